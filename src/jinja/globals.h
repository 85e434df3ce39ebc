#pragma once

#include <ctime>
#include <memory>
#include <vector>

#include "jinja/budget.h"
#include "jinja/value.h"

namespace runnel::jinja {

/// The result of `namespace()`, the only object whose attributes a template can assign.
class Namespace : public Object {
public:
    std::string_view get_type_name() const override { return "namespace"; }
    Value get_attribute(const Value& self, const Text& name) override;

    void set(const Value& name, Value value);
    void clear() { attributes_.clear(); }

private:
    Entries attributes_;
    std::unique_ptr<Reservation> reservation_ = std::make_unique<Reservation>(sizeof(Namespace));
};

/// The global functions available to a template during one rendering.
class Globals {
public:
    explicit Globals(std::time_t now) : now_(now) {}
    ~Globals();
    Globals(const Globals&) = delete;
    Globals& operator=(const Globals&) = delete;

    /// Returns the function `name`, or undefined. The result must not outlive this object.
    Value find(const Text& name);

private:
    class NamespaceFunction;

    std::time_t now_;
    /// Namespaces can form cycles and unbounded chains, so Globals retains them all and clears them in its destructor.
    std::vector<std::shared_ptr<Namespace>> namespaces_;
};

}  // namespace runnel::jinja
