#include <algorithm>
#include <csignal>
#include <cstdlib>

#include <dlfcn.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pwd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/error.h"
#include "base/os/os.h"
#include "base/os/shared_library.h"

namespace runnel::os {
namespace {

void set_socket_option(intptr_t socket, int level, int name, int value) {
    setsockopt(socket, level, name, &value, sizeof value);
}

}  // namespace

std::span<std::byte> map_memory(size_t size) {
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return {};
#if defined(__linux__)
    madvise(start, size, MADV_HUGEPAGE);
#endif
    return {static_cast<std::byte*>(start), size};
}

void unmap_memory(std::span<std::byte> memory) {
    munmap(memory.data(), memory.size());
}

int64_t get_process_id() {
    return getpid();
}

std::optional<std::string> get_env(const std::string& name) {
    const char* const value = std::getenv(name.c_str());
    return value != nullptr ? std::optional<std::string>(value) : std::nullopt;
}

std::filesystem::path get_home_directory() {
    if (std::string home = get_env("HOME").value_or(""); !home.empty()) return home;
    const passwd* user = getpwuid(getuid());
    return user != nullptr ? user->pw_dir : ".";
}

SharedLibrary::SharedLibrary(const std::string& name) : handle_(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr) throw_error("{}", dlerror());
}

void* SharedLibrary::find_symbol(const char* symbol) const {
    void* const address = dlsym(handle_, symbol);
    if (address == nullptr) throw_error("{}", dlerror());
    return address;
}

int get_termination_signal() {
    return SIGTERM;
}

void enable_syscall_restart(int signal) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    action.sa_flags |= SA_RESTART;
    sigaction(signal, &action, nullptr);
}

size_t raise_open_file_limit(size_t count) {
    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = std::clamp<rlim_t>(count, limit.rlim_cur, limit.rlim_max);
    if (setrlimit(RLIMIT_NOFILE, &limit) != 0) getrlimit(RLIMIT_NOFILE, &limit);
    return std::min<rlim_t>(count, limit.rlim_cur);
}

void enable_address_reuse(intptr_t socket) {
    set_socket_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
}

void enable_tcp_keepalive(intptr_t socket, std::chrono::seconds idle_time, std::chrono::seconds interval) {
    set_socket_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
#if defined(__APPLE__)
    set_socket_option(socket, IPPROTO_TCP, TCP_KEEPALIVE, idle_time.count());
#else
    set_socket_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, idle_time.count());
#endif
    set_socket_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, interval.count());
}

}  // namespace runnel::os
