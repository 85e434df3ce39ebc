# Finds the system libraries and defines the targets libs::NAME. If any are missing, fails with the command that
# installs all of them.

function(runnel_require found debian_package homebrew_formula)
    if(NOT ${found})
        set(missing_debian_packages ${missing_debian_packages} ${debian_package} PARENT_SCOPE)
        set(missing_homebrew_formulae ${missing_homebrew_formulae} ${homebrew_formula} PARENT_SCOPE)
    endif()
endfunction()

if(APPLE) # libedit is keg-only, because macOS also provides it
    list(APPEND CMAKE_PREFIX_PATH /opt/homebrew/opt/libedit /opt/homebrew)
endif()

find_package(PkgConfig QUIET)
runnel_require(PKG_CONFIG_FOUND pkg-config pkgconf)
find_package(Boost 1.81 QUIET CONFIG)
runnel_require(Boost_FOUND libboost1.81-dev boost)
find_package(CURL 7.88 QUIET)
runnel_require(CURL_FOUND libcurl4-openssl-dev curl)
find_package(Eigen3 QUIET CONFIG) # 3.4 or 5; no version is requested, because 5 rejects a request for 3.4
runnel_require(Eigen3_FOUND libeigen3-dev eigen)
find_package(nlohmann_json 3.11 QUIET)
runnel_require(nlohmann_json_FOUND nlohmann-json3-dev nlohmann-json)
find_package(OpenSSL 3 QUIET COMPONENTS Crypto)
runnel_require(OpenSSL_FOUND libssl-dev openssl@3)

macro(runnel_require_modules name debian_package homebrew_formula)
    pkg_check_modules(${name} QUIET IMPORTED_TARGET ${ARGN})
    runnel_require(${name}_FOUND ${debian_package} "${homebrew_formula}")
    runnel_library(${name} PkgConfig::${name})
endmacro()

runnel_require_modules(edit libedit-dev libedit libedit>=3.1)
runnel_require_modules(jpeg libjpeg-dev jpeg-turbo libjpeg>=2.1)
runnel_require_modules(pcre2 libpcre2-dev pcre2 libpcre2-8>=10.42)
runnel_require_modules(png libpng-dev libpng libpng>=1.6.39)
runnel_require_modules(webp libwebp-dev webp libwebpdemux>=1.2 libwebp>=1.2)
if(NOT APPLE)
    runnel_require_modules(stb libstb-dev "" stb)
    find_file(RUNNEL_MARKED marked.min.js PATH_SUFFIXES share/javascript/marked DOC "The chat page's Markdown parser")
    runnel_require(RUNNEL_MARKED libjs-marked "")
endif()

if(missing_debian_packages)
    runnel_fail_on_missing_packages("${missing_debian_packages}" "${missing_homebrew_formulae}")
endif()

find_package(Iconv REQUIRED) # part of the system
runnel_library(iconv Iconv::Iconv)
runnel_library(boost Boost::headers)
runnel_library(crypto OpenSSL::Crypto)
runnel_library(curl CURL::libcurl)
runnel_library(eigen Eigen3::Eigen)
runnel_library(json nlohmann_json::nlohmann_json)

if(APPLE) # Homebrew has no formula for stb, and marked's needs Node; these are stb_image 2.30 and marked 4.3.0
    file(DOWNLOAD https://raw.githubusercontent.com/nothings/stb/013ac3beddff3dbffafd5177e7972067cd2b5083/stb_image.h
        ${PROJECT_BINARY_DIR}/stb/stb_image.h
        EXPECTED_HASH SHA256=594c2fe35d49488b4382dbfaec8f98366defca819d916ac95becf3e75f4200b3)
    runnel_compile_stb(${PROJECT_BINARY_DIR}/stb)
    set(RUNNEL_MARKED ${PROJECT_BINARY_DIR}/marked.min.js)
    file(DOWNLOAD https://raw.githubusercontent.com/markedjs/marked/d65cf6353c93bde557665787270daa3a25514ce8/marked.min.js
        ${RUNNEL_MARKED} EXPECTED_HASH SHA256=c68075672d976e4777390560baa112194855bd4404b13647da4855aae1f9360c)
endif()
