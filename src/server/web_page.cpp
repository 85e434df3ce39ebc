#include "server/web_page.h"

#include <array>
#include <format>

#include <openssl/evp.h>

#include "base/digest.h"

namespace runnel {
namespace {

constexpr char web_page_text[] =
#include "web_page.inc"
    ;

/// Returns a Content-Security-Policy hash source for the content of each `tag` element in `page`.
std::string hash_inline_blocks(std::string_view page, std::string_view tag) {
    const std::string opening = std::format("<{}", tag);
    const std::string closing = std::format("</{}>", tag);
    std::string hashes;
    for (size_t offset = page.find(opening); offset != std::string_view::npos; offset = page.find(opening, offset)) {
        const size_t begin = page.find('>', offset) + 1;
        offset = page.find(closing, begin);
        const std::string_view block = page.substr(begin, offset - begin);
        const Sha256 digest = Hasher().add_bytes(std::as_bytes(std::span(block))).finish();
        std::array<char, 2 * sizeof digest> base64{};
        EVP_EncodeBlock(reinterpret_cast<unsigned char*>(base64.data()), digest.data(), digest.size());
        hashes += std::format(" 'sha256-{}'", base64.data());
    }
    return hashes;
}

}  // namespace

std::string_view get_web_page() {
    return {web_page_text, sizeof web_page_text - 1};
}

std::string make_content_security_policy(std::string_view page) {
    return std::format(
        "default-src 'none'; script-src{}; style-src{}; connect-src 'self'; img-src data: blob:; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'",
        hash_inline_blocks(page, "script"), hash_inline_blocks(page, "style"));
}

}  // namespace runnel
