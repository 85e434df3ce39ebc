# A project that uses an installed Runnel.
cmake_minimum_required(VERSION 4.4)
project(ask LANGUAGES C)

find_package(runnel 0.1 REQUIRED)
add_executable(ask ask.c)
target_link_libraries(ask PRIVATE runnel::runnel)
