#pragma once

#include <string>
#include <string_view>

namespace runnel {

/// Returns the chat page, which the build assembles from the files in web/ and a Markdown parser.
std::string_view get_web_page();

/// Returns a policy that allows only the inline scripts and styles of `page`, and connections only to its origin.
std::string make_content_security_policy(std::string_view page);

}  // namespace runnel
