#pragma once

#include "base/error.h"
#include "base/json.h"

namespace runnel::grammar {

/// A schema error that would leave a value unconstrained. It is reported even if the schema is not strict.
class InvalidSchemaError : public Error {
public:
    using Error::Error;
};

struct SchemaDocument {
    const Json* schema = nullptr;
    bool strict = false;
};

/// Removes OpenAI's envelopes, `{name, strict, schema}` and `response_format`, and applies their `strict: true`.
SchemaDocument unwrap_schema(const Json& document, bool strict);

}  // namespace runnel::grammar
