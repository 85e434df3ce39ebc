#pragma once

#include <memory>
#include <string>

namespace runnel {

/// Reads lines from the terminal, with UTF-8 line editing and an in-memory history.
class LineEditor {
public:
    enum class ReadStatus { Line, Interrupted, EndOfInput };

    static const char* const eof_keys;

    LineEditor();
    ~LineEditor();

    /// Reads one line without its newline. Returns Interrupted for Ctrl-C and EndOfInput for eof_keys. Pasted text is
    /// returned as one line with embedded newlines.
    ReadStatus read_line(const std::string& prompt, std::string& line);

private:
    struct State;
    std::unique_ptr<State> state_;
};

}  // namespace runnel
