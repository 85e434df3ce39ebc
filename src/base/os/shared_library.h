#pragma once

#include <string>

namespace runnel::os {

/// A dlopen handle that is never closed. Failures throw Error. Not implemented on Windows, which has no GPU backend.
class SharedLibrary {
public:
    explicit SharedLibrary(const std::string& name);
    void* find_symbol(const char* symbol) const;

private:
    void* handle_;
};

}  // namespace runnel::os
