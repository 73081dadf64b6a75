#include "coordinator/http/shared_fields.h"

#include <utility>

#include "absl/strings/numbers.h"
#include "coordinator/limits.h"

namespace longleaf {
namespace {

constexpr size_t kMaxConstraintChoices = 1 << 16;

constexpr std::pair<v1::Attention, const char*> kAttentionNames[] = {
    {v1::ATTENTION_DENSE, "dense"},
    {v1::ATTENTION_RETRIEVAL, "retrieval"},
    {v1::ATTENTION_SKIM, "skim"}};

uint64_t ReadSeed(const Field& seed) {
  // Negative seeds wrap, as two's complement.
  if (seed.json().is_number_integer()) return seed.json().get<uint64_t>();
  return static_cast<uint64_t>(seed.Integer(-kExactInDouble, kExactInDouble));
}

v1::Sampling ReadSampling(Field& body) {
  v1::Sampling sampling;
  if (const Field value = body["temperature"]) sampling.set_temperature(value.Float());
  if (const Field value = body["top_k"]) sampling.set_top_k(value.Int());
  if (const Field value = body["top_p"]) sampling.set_top_p(value.Float());
  if (const Field value = body["min_p"]) sampling.set_min_p(value.Float());
  if (const Field value = body["repetition_penalty"])
    sampling.set_repetition_penalty(value.Float());
  if (const Field value = body["presence_penalty"]) sampling.set_presence_penalty(value.Float());
  if (const Field value = body["frequency_penalty"]) sampling.set_frequency_penalty(value.Float());
  if (const Field value = body["seed"]) sampling.set_seed(ReadSeed(value));
  const Field biases = body["logit_bias"];
  for (const auto& [key, bias] : biases.Unread(kMaxLogitBiases)) {
    int32_t id = 0;
    if (!absl::SimpleAtoi(key, &id)) biases.Refuse("must have token ids as its keys");
    (*sampling.mutable_logit_bias())[id] = bias.Float();
  }
  return sampling;
}

v1::ContextUse ReadContext(Field& context) {
  v1::ContextUse use;
  if (!context.json().is_object()) {
    use.set_name(context.Text());
    return use;
  }
  use.set_name(Required(context["name"]).Text());
  use.set_keep(context["keep"].Bool());
  if (const Field length = context["expected_length"]) use.set_expected_length(length.Int());
  context.RefuseUnread();
  return use;
}

// vLLM has each kind under two names.
void ReadConstraints(Field& body, Completion& completion) {
  Field newer = body["structured_outputs"];
  const auto read = [&](std::string_view path, std::string_view older, auto set) {
    if (const Field field = newer[path.substr(path.find('.') + 1)]) {
      set(field, ConstraintOf(field, path, completion));
    }
    if (const Field field = body[older]) set(field, ConstraintOf(field, older, completion));
  };
  read("structured_outputs.json", "guided_json", [](const Field& schema, v1::Constraint& to) {
    to.set_json_schema(schema.json().is_string() ? schema.Text() : schema.ObjectText());
  });
  read("structured_outputs.regex", "guided_regex",
       [](const Field& regex, v1::Constraint& to) { to.set_regex(regex.Text()); });
  read("structured_outputs.grammar", "guided_grammar",
       [](const Field& grammar, v1::Constraint& to) { to.set_grammar(grammar.Text()); });
  read("structured_outputs.choice", "guided_choice", [](const Field& list, v1::Constraint& to) {
    v1::Constraint::Strings& choice = *to.mutable_choice();
    for (const Field& item : list.Items(kMaxConstraintChoices)) choice.add_values(item.Text());
  });
  if (const Field any = newer["json_object"]; any.Bool()) {
    ConstraintOf(any, "structured_outputs.json_object", completion)
        .set_json_schema(kAnyObjectSchema);
  }
  static const Json kNeutral = {{"disable_additional_properties", false},
                                {"disable_any_whitespace", false}};
  newer.AllowOnly(kNeutral);
  newer.Ignore({"disable_fallback"});
  newer.RefuseUnread();
  body.Ignore({"guided_decoding_backend"});
}

}  // namespace

Completion ReadShared(Field& body) {
  Completion completion{.stream = body["stream"].Bool()};
  v1::GenerateRequest& request = completion.requests.emplace_back();
  request.set_model(body["model"].Text());
  request.set_return_progress(completion.stream);
  *request.mutable_sampling() = ReadSampling(body);
  ReadIds(body["stop_token_ids"], *request.mutable_stop_token_ids());
  request.set_ignore_eos(body["ignore_eos"].Bool());
  request.set_min_tokens(body["min_tokens"].Int());
  request.set_include_stop_string(body["include_stop_str_in_output"].Bool());
  if (const Field show = body["include_reasoning"]) request.set_hide_reasoning(!show.Bool());
  if (const Field add = body["add_special_tokens"]) request.set_add_special_tokens(add.Bool());
  if (const Field skip = body["skip_special_tokens"]) request.set_keep_special_tokens(!skip.Bool());
  if (const Field last = body["truncate_prompt_tokens"]) {
    request.set_truncate_prompt_tokens(last.Int());
  }
  if (Field context = body["context"]) *request.mutable_context() = ReadContext(context);
  request.set_attention(ReadAttention(body["attention"]));
  request.set_cache_salt(body["cache_salt"].Text());
  request.set_priority(body["priority"].Int());
  ReadConstraints(body, completion);
  body.Ignore({"cache_control", "metadata", "service_tier"});
  return completion;
}

void ReadStops(const Field& stop, v1::GenerateRequest& request) {
  if (stop.json().is_array()) {
    for (const Field& item : stop.Items(kMaxStops)) request.add_stop(item.Text());
  } else if (stop) {
    request.add_stop(stop.Text());
  }
}

v1::Constraint& ConstraintOf(const Field& field, std::string_view name, Completion& completion) {
  const std::string_view other = std::exchange(completion.names.constraint, name);
  if (!other.empty()) field.Refuse(Cat("cannot go with ", other));
  return *completion.requests.front().mutable_constraint();
}

void RefuseMedia(const Field& type) {
  for (const std::string_view medium : {"image", "audio", "video"}) {
    if (type.Text().find(medium) == std::string::npos) continue;
    type.Refuse(Cat(medium, " input is not supported: this server reads only text"));
  }
}

std::string ReadContent(const Field& content) {
  if (!content.json().is_array()) return content.Text();
  std::string text;
  const char* separator = "";
  for (Field& part : content.Items(kMaxParts)) {
    // The Responses API has input_text, output_text, reasoning_text and summary_text.
    if (const Field type = part["type"]; type.Text() != "text" && !type.Text().ends_with("_text")) {
      RefuseMedia(type);
      type.Refuse("must be a kind of text: this server reads no images, audio, video or files");
    }
    text.append(std::exchange(separator, "\n")).append(Required(part["text"]).Text());
  }
  return text;
}

void ReadIds(const Field& field, google::protobuf::RepeatedField<int32_t>& ids) {
  const std::vector<int32_t> read = field.Ids();
  ids.Add(read.begin(), read.end());
}

v1::Attention ReadAttention(const Field& attention) {
  for (const auto& [mode, name] : kAttentionNames) {
    if (attention.Text() == name) return mode;
  }
  if (attention) attention.Refuse(R"(must be "dense", "retrieval" or "skim")");
  return v1::ATTENTION_UNSPECIFIED;
}

Json AttentionName(v1::Attention attention) {
  for (const auto& [mode, name] : kAttentionNames) {
    if (attention == mode) return name;
  }
  return nullptr;
}

void CheckModel(Field& body, std::string_view served) {
  const Field model = body["model"];
  if (model.Text().empty() || model.Text() == served) return;
  model.Refuse(Cat("this server has only ", served), absl::StatusCode::kNotFound);
}

}  // namespace longleaf
