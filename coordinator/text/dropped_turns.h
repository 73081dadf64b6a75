// Keeps a template from leaving calls and their results out of a prompt without a word.
#pragma once

#include "absl/status/status.h"
#include "base/json.h"
#include "coordinator/text/jinja/template.h"

namespace longleaf {

// Puts the calls in variables["messages"] in a form that the template shows. Fails, naming the
// message, if there is no such form, or if a message of a role such as "tool" is left out.
absl::Status ShowEveryTurn(const jinja::Template& chat_template, Json& variables);

}  // namespace longleaf
