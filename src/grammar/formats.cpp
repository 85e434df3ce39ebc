#include "grammar/formats.h"

#include <format>
#include <initializer_list>
#include <map>
#include <string>

namespace runnel::grammar {
namespace {

class FormatTable {
public:
    FormatTable() {
        add_time_formats();
        add_address_formats();
        add_reference_formats();
        add_uuid_format("uuid", hex_, hex_);
        for (const std::string version : {"1", "3", "4", "5"}) add_uuid_format("uuid" + version, version, "[89abAB]");
        add_format({"byte", "base64"}, "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?");
        for (const char* name : {"password", "binary", "path", "file-path", "directory-path"}) patterns[name] = "";
    }

    std::map<std::string, std::string, std::less<>> patterns;

private:
    void add_format(std::initializer_list<std::string> names, const std::string& pattern) {
        for (const std::string& name : names) patterns[name] = "^(" + pattern + ")$";
    }

    void add_time_formats() {
        const std::string leap_year = R"((\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00))";
        const std::string day = R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))";
        const std::string date = R"((\d{4}-)" + day + "|" + leap_year + "-02-29)";
        const std::string minute = R"(([01]\d|2[0-3]):[0-5]\d)";
        const std::string time = minute + R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])" + minute + ")";
        const std::string time_duration = R"(T(\d{1,9}H(\d{1,9}M)?(\d{1,9}S)?|\d{1,9}M(\d{1,9}S)?|\d{1,9}S))";
        const std::string date_duration = R"((\d{1,4}Y(\d{1,4}M)?(\d{1,6}D)?|\d{1,4}M(\d{1,6}D)?|\d{1,6}D))";
        patterns["date"] = "^(?!0000)" + date + "$";
        patterns["date-time"] = "^(?!0000)" + date + "T" + time + "$";
        add_format({"time"}, time);
        add_format({"duration"}, "P(" + date_duration + "(" + time_duration + ")?|" + time_duration + R"(|\d{1,4}W))");
    }

    void add_address_formats() {
        const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
        const std::string ipv4 = octet + R"((\.)" + octet + "){3}";
        add_format({"ipv4"}, ipv4);
        add_format({"ipv6"}, make_ipv6_pattern(ipv4));
        add_format({"ipvanyaddress"}, ipv4 + "|" + make_ipv6_pattern(ipv4));

        // Consecutive hyphens are excluded because they require valid Punycode. The last label starts with a letter,
        // which distinguishes a host name from an IP address.
        const std::string label_rest = "(-?[A-Za-z0-9])*";
        const std::string host = "([A-Za-z0-9]" + label_rest + R"(\.)*[A-Za-z])" + label_rest;
        for (const char* name : {"hostname", "idn-hostname"}) patterns[name] = "^(?!.*[^.]{64})" + host + "$";

        const std::string word = R"([\w!#$%&'*+/=?^`{|}~-]+)";
        const std::string label = "[A-Za-z0-9]+(-+[A-Za-z0-9]+)*";
        add_format({"email", "idn-email"}, word + R"((\.)" + word + ")*@(" + label + R"(\.)+[A-Za-z]{2,})");
    }

    void add_reference_formats() {
        const auto add_uris = [this](const std::string& name, const std::string& letters) {
            const auto uri_char = [&](const char* extra_chars) {
                return "([" + letters + R"(.~!$&'()*+,;=)" + extra_chars + "-]|%" + hex_ + "{2})";
            };
            const std::string authority = "//(" + uri_char(":") + "*@)?" + uri_char("") + R"(*(:\d*)?)";
            const std::string path = "(/" + uri_char(":@/") + "*)?";
            const std::string suffix = R"((\?)" + uri_char(":@/?") + "*)?(#" + uri_char(":@/?") + "*)?";
            const std::string rootless = uri_char(":@") + "+" + path;
            const std::string rooted = authority + path + "|/(" + rootless + ")?";
            const std::string absolute = "[A-Za-z][A-Za-z0-9+.-]*:(" + rooted + "|" + rootless + ")" + suffix;
            const std::string relative = "(" + rooted + "|" + uri_char("@") + "+" + path + ")?" + suffix;
            add_format({name}, absolute);
            add_format({name + "-reference"}, absolute + "|" + relative);
        };
        add_uris("uri", R"(\w)");
        add_uris("iri", R"(\w\u00a0-\ud7ff)");
        patterns["url"] = patterns["uri"];

        const std::string variable = R"(\w+(\.\w+)*(\*|:[1-9]\d{0,3})?)";
        add_format({"uri-template"}, R"(([\w.~!#$&()*+,/:;=?@\[\]-]|%)" + hex_ + R"({2}|\{[+#./;?&]?)" + variable +
                                         "(," + variable + R"()*\})*)");
        const std::string pointer = "(/([^/~]|~[01])*)*";
        add_format({"json-pointer"}, pointer);
        add_format({"relative-json-pointer"}, R"((0|[1-9]\d*)(#|)" + pointer + ")");
    }

    void add_uuid_format(const std::string& name, const std::string& version, const std::string& variant) {
        add_format({name}, std::format("{0}{{8}}-{0}{{4}}-{1}{0}{{3}}-{2}{0}{{3}}-{0}{{12}}", hex_, version, variant));
    }

    /// Matches eight groups, or fewer with one "::". An IPv4 address counts as the last two groups.
    std::string make_ipv6_pattern(const std::string& ipv4) const {
        const std::string group = hex_ + "{1,4}";
        std::string pattern = std::format("({0}:){{7}}{0}|({0}:){{6}}{1}|::([fF]{{4}}:)?{1}", group, ipv4);
        for (int group_count = 0; group_count <= 7; ++group_count) {
            pattern += group_count == 0 ? "|::" : std::format("|({}:){{{}}}:", group, group_count);
            if (group_count < 7) pattern += std::format("({0}(:{0}){{0,{1}}})?", group, 6 - group_count);
        }
        return pattern;
    }

    const std::string hex_ = "[0-9a-fA-F]";
};

}  // namespace

std::optional<std::string_view> find_format_pattern(std::string_view format) {
    static const FormatTable table;
    const auto found = table.patterns.find(format);
    return found != table.patterns.end() ? std::optional<std::string_view>(found->second) : std::nullopt;
}

}  // namespace runnel::grammar
