#include "coordinator/http/context_json.h"

#include <utility>

#include "coordinator/call.h"
#include "coordinator/http/openai_request.h"
#include "coordinator/text/unicode.h"

namespace longleaf {
namespace {

// A request with the name, and whichever of the common fields it has.
template <class Request>
Request Named(Field& body, const std::string& name, FieldNames& names) {
  Request request;
  request.set_name(name);
  if constexpr (requires { request.expected_length(); }) {
    if (const Field length = body["expected_length"]) request.set_expected_length(length.Int());
  }
  if constexpr (requires { request.ttl_seconds(); }) {
    if (const Field ttl = body["ttl_seconds"])
      request.set_ttl_seconds(ttl.Integer(0, kExactInDouble));
  }
  if constexpr (requires { request.chat(); }) {
    const Field prompt = body["prompt"];
    ReadPrompt(prompt, request);
    if (body["messages"]) {
      if (prompt) prompt.Refuse("cannot go with messages");
      *request.mutable_chat() = ReadChat(body);
      names.prompt = "messages";
    }
  }
  return request;
}

v1::EraseContextRequest ReadErase(Field& body, const std::string& name, FieldNames& names) {
  auto request = Named<v1::EraseContextRequest>(body, name, names);
  names.prompt = "text";
  const Field text = body["text"];
  if (text && text.Text().empty()) text.Refuse("cannot be empty");
  request.set_text(text.Text());
  request.set_begin((text ? body["begin"] : Required(body["begin"])).Int());
  request.set_end((text ? body["end"] : Required(body["end"])).Int());
  if (const Field replacement = body["replacement"]; replacement.json().is_array()) {
    ReadIds(replacement, *request.mutable_new_tokens()->mutable_ids());
  } else if (replacement) {
    request.set_new_text(replacement.Text());
  }
  return request;
}

// `target` is NAME/ACTION, and a name may have slashes of its own.
ContextRequest ReadAction(Field& body, const std::string& target, FieldNames& names) {
  const size_t slash = target.rfind('/');
  const std::string name = target.substr(0, slash);
  const std::string action = slash == target.npos ? "" : target.substr(slash + 1);
  if (action == "append") return Named<v1::AppendContextRequest>(body, name, names);
  if (action == "save") return Named<v1::SaveContextRequest>(body, name, names);
  if (action == "erase") return ReadErase(body, name, names);
  if (action == "fork") {
    auto request = Named<v1::ForkContextRequest>(body, name, names);
    request.set_new_name(Required(body["new_name"]).Text());
    return request;
  }
  if (action == "truncate") {
    auto request = Named<v1::TruncateContextRequest>(body, name, names);
    request.set_length(Required(body["length"]).Int());
    return request;
  }
  body.Refuse("was sent to no action; add /append, /fork, /truncate, /erase or /save to the path",
              absl::StatusCode::kNotFound);
  return {};
}

ContextRequest ReadRequest(Field& fields, const HttpRequest& http, FieldNames& names) {
  if (http.path == kContextsPath) {
    if (http.method != "POST") return v1::ListContextsRequest();
    auto request = Named<v1::CreateContextRequest>(fields, Required(fields["name"]).Text(), names);
    request.set_attention(ReadAttention(fields["attention"]));
    return request;
  }
  const std::string target = http.path.substr(kContextsPath.size() + 1);
  if (http.method == "POST") return ReadAction(fields, target, names);
  if (http.method == "DELETE") return Named<v1::DeleteContextRequest>(fields, target, names);
  auto request = Named<v1::GetContextRequest>(fields, target, names);
  request.set_return_token_ids(fields["return_token_ids"].Bool());
  return request;
}

}  // namespace

absl::StatusOr<ContextCall> ParseContextCall(const HttpRequest& request, std::string_view served) {
  if (unicode::ValidPrefix(request.path) < request.path.size()) {
    return InvalidField("name", "must be UTF-8");
  }
  const auto map = [&](Field& fields) {
    ContextCall call;
    CheckModel(fields, served);
    call.request = ReadRequest(fields, request, call.names);
    return call;
  };
  // A guard such as expected_length must not be passed over for being in the wrong place.
  if (request.method == "POST") {
    if (!request.query.empty()) return InvalidArgument("this call takes its fields in the body");
    return MapBody(request.body.empty() ? "{}" : std::string_view(request.body), map);
  }
  if (!request.body.empty()) return InvalidArgument("this call takes its fields in the query");
  Json::object_t query;
  for (const auto& [key, value] : request.query) {
    query.emplace_back(key, ParseJson(value).value_or(value));
  }
  return MapObject(Json(std::move(query)), map);
}

std::string ContextText(const v1::Context& context) {
  const Json resident = {{"device", context.resident_bytes().device()},
                         {"host", context.resident_bytes().host()}};
  std::string text =
      Dump({{"object", "context"},
            {"name", context.name()},
            {"length", context.length()},
            {"attention", AttentionName(context.attention())},
            {"create_time", context.create_time()},
            {"update_time", context.update_time()},
            {"expire_time", context.expire_time() > 0 ? Json(context.expire_time()) : Json()},
            {"saved_bytes", context.saved_bytes()},
            {"damaged", context.damaged()},
            {"warnings", context.warnings()}});
  if (context.has_resident_bytes()) {
    AddMember(text, "resident_tokens", Cat(context.resident_tokens()));
    AddMember(text, "resident_bytes", Dump(resident));
  }
  if (context.token_ids_size() > 0) AddLongMember(text, "token_ids", IdsText(context.token_ids()));
  return text;
}

}  // namespace longleaf
