#include "coordinator/http/dialect.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "coordinator/call.h"

namespace longleaf {
namespace {

int HttpStatus(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kFailedPrecondition:
    case absl::StatusCode::kOutOfRange:
    case absl::StatusCode::kUnimplemented:
      return 400;
    case absl::StatusCode::kUnauthenticated:
      return 401;
    case absl::StatusCode::kNotFound:
      return 404;
    case absl::StatusCode::kAborted:
    case absl::StatusCode::kAlreadyExists:
      return 409;
    case absl::StatusCode::kResourceExhausted:
      return 429;
    case absl::StatusCode::kUnavailable:
    case absl::StatusCode::kCancelled:
      return 503;
    case absl::StatusCode::kDeadlineExceeded:
      return 504;
    default:
      return 500;
  }
}

}  // namespace

absl::Status WithHttpField(const absl::Status& error, const FieldNames& names) {
  const std::string field = FieldOf(error);
  // The first that the field starts with replaces it; one that ends in a dot is only taken off.
  const std::pair<std::string_view, std::string_view> renames[] = {
      {"sampling.", ""},
      {"chat.messages", names.prompt},
      {"chat.tools_json", "tools"},
      {"chat.required_tool", "tool_choice"},
      {"chat.template_kwargs_json", "chat_template_kwargs"},
      {"chat.reasoning_effort", names.reasoning_effort},
      {"chat.", ""},
      {"chat", names.prompt},
      {"constraint", names.constraint},
      {"prompt_logprobs", names.prompt_logprobs},
      {"prompt_alternatives", names.prompt_logprobs},
      {"prompt", names.prompt},
      {"text", names.prompt},
      {"tokens", names.prompt},
      {"ids", "tokens"},
      {"new_text", "replacement"},
      {"new_tokens", "replacement"},
      {"stop_token_ids", "stop_token_ids"},
      {"stop", names.stop},
      {"logprobs", names.logprobs},
      {"max_tokens", names.max_tokens}};
  for (const auto& [from, to] : renames) {
    if (!field.starts_with(from)) continue;
    return WithField(error, from.ends_with('.') ? std::string_view(field).substr(from.size()) : to);
  }
  return error;
}

HttpError ToHttpError(const absl::Status& error, const std::string& request_id) {
  const std::string field = FieldOf(error);
  const absl::Duration wait = RetryHintOf(error).value_or(absl::ZeroDuration());
  return {.status = HttpStatus(error.code()),
          .message = std::string((field.empty() ? error : Annotate(error, field)).message()),
          .param = field,
          .retry_seconds = std::max(1, static_cast<int>(std::ceil(absl::ToDoubleSeconds(wait)))),
          .headers = IdHeaders(request_id)};
}

HttpHeaders IdHeaders(const std::string& request_id) {
  return {{"X-Request-Id", request_id}, {"Request-Id", request_id}};
}

std::string Dump(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

void AddMember(std::string& object, std::string_view key, std::string_view value) {
  object.pop_back();
  absl::StrAppend(&object, ",\"", AbslView(key), "\":", AbslView(value), "}");
}

void AddLongMember(std::string& object, std::string_view key, std::string value) {
  AddMember(object, key, "");
  object.pop_back();
  object = std::move(value.insert(0, object) += '}');
}

std::string IdsText(const google::protobuf::RepeatedField<int32_t>& ids) {
  return ListText(ids, [](int32_t id) { return Cat(id); });
}

void AddSeedAndContext(const v1::GenerateResponse& answer, Json& envelope) {
  envelope["seed"] = answer.seed();
  if (!answer.has_context()) return;
  const v1::Context& context = answer.context();
  envelope["context"] = {{"name", context.name()}, {"length", context.length()}};
  if (context.warnings_size() > 0) envelope["context"]["warnings"] = context.warnings();
}

}  // namespace longleaf
