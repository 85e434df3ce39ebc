#include <cerrno>
#include <csignal>
#include <cstdio>

#include <histedit.h>

#include "base/error.h"
#include "base/os/os.h"
#include "base/os/streams.h"
#include "cli/line_editor.h"
#include "server/signal_watcher.h"

namespace runnel {

struct LineEditor::State {
    // Prefer stderr for the prompt, so that stdout can be redirected.
    FILE* output = os::is_terminal(stderr) ? stderr : stdout;
    std::unique_ptr<History, decltype(&history_end)> line_history{history_init(), history_end};
    std::unique_ptr<EditLine, decltype(&el_end)> editor{el_init("runnel", stdin, output, stderr), el_end};
    std::string prompt;
    bool is_interrupted = false;
    SignalWatcher on_resume{{SIGCONT}, [this] { set_bracketed_paste(true); }};  // the shell resets it on Ctrl-Z

    static State& from_editor(EditLine* editor) {
        void* state = nullptr;
        el_get(editor, EL_CLIENTDATA, &state);
        return *static_cast<State*>(state);
    }

    static char* get_prompt(EditLine* editor) { return from_editor(editor).prompt.data(); }

    static unsigned char handle_interrupt(EditLine* editor, int /*key*/) {
        from_editor(editor).is_interrupted = true;
        return CC_EOF;
    }

    /// Enables or disables bracketed paste, in which the terminal wraps pasted text in \e[200~ and \e[201~.
    void set_bracketed_paste(bool is_enabled) const {
        if (os::is_terminal(output) && os::get_env("TERM").value_or("dumb") != "dumb")
            os::write_text(output, is_enabled ? "\x1b[?2004h" : "\x1b[?2004l");
    }

    /// Inserts the input up to the paste end marker as literal text. The terminal driver may have swapped CR and LF.
    static unsigned char handle_paste(EditLine* editor, int /*key*/) {
        constexpr std::wstring_view end_marker = L"\x1b[201~";
        std::wstring pasted;
        while (!pasted.ends_with(end_marker)) {
            wchar_t next = 0;
            if (el_wgetc(editor, &next) <= 0) return CC_EOF;
            pasted += next;
        }
        pasted.resize(pasted.size() - end_marker.size());
        std::wstring text;
        for (size_t i = 0; i < pasted.size(); ++i) {
            const std::wstring_view pair = std::wstring_view(pasted).substr(i, 2);
            if (pair == L"\r\n" || pair == L"\n\r") ++i;
            if (pasted[i] != 0) text += pasted[i] == L'\r' ? L'\n' : pasted[i];
        }
        el_winsertstr(editor, text.c_str());
        return CC_REFRESH;
    }
};

const char* const LineEditor::eof_keys = "Ctrl-D";

LineEditor::LineEditor() {
    // libedit drops bytes that the locale cannot decode, and containers rarely set a locale.
    os::use_utf8_locale();
    state_ = std::make_unique<State>();
    EditLine* editor = state_->editor.get();
    if (editor == nullptr || !state_->line_history) throw_error("cannot set up line editing");

    HistEvent event;
    history(state_->line_history.get(), &event, H_SETSIZE, 1000);
    history(state_->line_history.get(), &event, H_SETUNIQUE, 1);
    el_set(editor, EL_CLIENTDATA, state_.get());
    el_set(editor, EL_PROMPT, State::get_prompt);
    el_set(editor, EL_EDITOR, "emacs");
    el_set(editor, EL_HIST, history, state_->line_history.get());
    el_set(editor, EL_SIGNAL, 1);
    el_set(editor, EL_BIND, "^W", "ed-delete-prev-word", nullptr);
    el_set(editor, EL_BIND, "^R", "em-inc-search-prev", nullptr);
    el_set(editor, EL_BIND, "\\e[3~", "ed-delete-next-char", nullptr);
    el_set(editor, EL_BIND, "\t", "ed-insert", nullptr);
    // Read Ctrl-C as a key while editing: SIGINT could be delivered to another thread and leave the read blocked.
    el_set(editor, EL_SETTY, "-d", "-intr", nullptr);
    el_set(editor, EL_ADDFN, "interrupt", "Abandon the line", State::handle_interrupt);
    el_set(editor, EL_BIND, "^C", "interrupt", nullptr);
    el_set(editor, EL_ADDFN, "paste", "Insert pasted text", State::handle_paste);
    el_set(editor, EL_BIND, "\\e[200~", "paste", nullptr);
    state_->set_bracketed_paste(true);
}

LineEditor::~LineEditor() {
    state_->set_bracketed_paste(false);
}

LineEditor::ReadStatus LineEditor::read_line(const std::string& prompt, std::string& line) {
    state_->prompt = prompt;
    state_->is_interrupted = false;
    int count = 0;
    errno = 0;
    const char* input = el_gets(state_->editor.get(), &count);
    if (input == nullptr) {
        const bool is_interrupted = state_->is_interrupted || (count < 0 && errno == EINTR);
        std::fputc('\n', state_->output);
        return is_interrupted ? ReadStatus::Interrupted : ReadStatus::EndOfInput;
    }
    line = input;
    if (line.ends_with('\n')) line.pop_back();
    HistEvent event;
    if (!line.empty()) history(state_->line_history.get(), &event, H_ENTER, line.c_str());
    return ReadStatus::Line;
}

}  // namespace runnel
