#include "coordinator/http/openai_routes.h"

#include <algorithm>
#include <utility>

#include "absl/random/random.h"
#include "absl/strings/ascii.h"
#include "absl/time/clock.h"
#include "coordinator/coordinator.h"
#include "coordinator/http/openai_response.h"
#include "coordinator/http/relay.h"

namespace longleaf {
namespace {

using ExchangePtr = std::shared_ptr<HttpExchange>;

constexpr std::string_view kModelPath = "/v1/models/";
constexpr size_t kMaxRequestIdBytes = 128;

// The client's own, if it is fit to be sent back in a header.
std::string RequestId(const HttpRequest& request) {
  const std::string_view given = request.header("x-request-id");
  if (!given.empty() && given.size() <= kMaxRequestIdBytes &&
      std::ranges::all_of(given, absl::ascii_isgraph)) {
    return std::string(given);
  }
  thread_local absl::BitGen random;
  return Cat(absl::Hex(absl::Uniform<uint64_t>(random), absl::kZeroPad16),
             absl::Hex(absl::Uniform<uint64_t>(random), absl::kZeroPad16));
}

HttpResponse Refusal(const absl::Status& error, const std::string& request_id) {
  HttpResponse response = ErrorResponse(error);
  response.headers.emplace_back("X-Request-Id", request_id);
  return response;
}

absl::StatusOr<Caller> Identify(const Coordinator& coordinator, const HttpRequest& request) {
  Caller caller{.request_id = RequestId(request),
                .traceparent = std::string(request.header("traceparent"))};
  ASSIGN_OR_RETURN(caller.tenant, coordinator.Authenticate(request.header("authorization")));
  return caller;
}

template <absl::StatusOr<Completion> (*Parse)(std::string_view)>
absl::Status Complete(Coordinator& coordinator, const HttpRequest& request, ExchangePtr exchange) {
  ASSIGN_OR_RETURN(const Caller caller, Identify(coordinator, request));
  ASSIGN_OR_RETURN(Completion completion, Parse(request.body));
  Relay(
      std::move(completion), caller.request_id, std::move(exchange),
      [&](v1::GenerateRequest one) { return coordinator.GenerateStream(caller, std::move(one)); });
  return absl::OkStatus();
}

// Adds a member to the text of an object that has one already.
void AppendList(std::string& json, const char* key, const auto& items, auto print) {
  json += Cat(",\"", key, "\":[");
  for (const char* separator = ""; const auto& item : items) {
    (json += std::exchange(separator, ",")) += print(item);
  }
  json += ']';
}

// Answers with the JSON text that `print` makes of a result, or with the error.
template <class Result>
Done<Result> RespondWith(ExchangePtr exchange, AnswerStyle style,
                         std::function<std::string(const Result&)> print) {
  return [exchange = std::move(exchange), style, print](absl::StatusOr<Result> result) {
    exchange->Respond(result.ok() ? HttpResponse{.body = print(*result)}
                                  : ErrorResponse(WithHttpField(result.status(), style)));
  };
}

absl::Status Tokenize(Coordinator& coordinator, const HttpRequest& request, ExchangePtr exchange) {
  const v1::Model model = coordinator.model();
  ASSIGN_OR_RETURN(const Caller caller, Identify(coordinator, request));
  ASSIGN_OR_RETURN(v1::TokenizeRequest parsed, ParseTokenize(request.body, model.name()));
  const AnswerStyle style{.chat = parsed.has_chat()};
  // Straight to text, since a tree of millions of tokens would be many times its size.
  const auto print = [limit = model.max_context(),
                      with_pieces = parsed.return_pieces()](const v1::TokenizeResponse& result) {
    std::string json = Cat(R"({"count":)", result.ids_size(), R"(,"max_model_len":)", limit);
    AppendList(json, "tokens", result.ids(), [](int32_t id) { return Cat(id); });
    if (with_pieces) AppendList(json, "token_strs", result.pieces(), Dump);
    return std::move(json += '}');
  };
  coordinator.Tokenize(caller, std::move(parsed),
                       RespondWith<v1::TokenizeResponse>(std::move(exchange), style, print));
  return absl::OkStatus();
}

absl::Status Detokenize(Coordinator& coordinator, const HttpRequest& request,
                        ExchangePtr exchange) {
  ASSIGN_OR_RETURN(const Caller caller, Identify(coordinator, request));
  ASSIGN_OR_RETURN(v1::DetokenizeRequest parsed,
                   ParseDetokenize(request.body, coordinator.model().name()));
  const auto print = [](const v1::DetokenizeResponse& result) {
    return Dump(Json{{"prompt", result.text()}});
  };
  coordinator.Detokenize(caller, std::move(parsed),
                         RespondWith<v1::DetokenizeResponse>(std::move(exchange), {}, print));
  return absl::OkStatus();
}

Json ModelCard(const v1::Model& model) {
  static const int64_t created = absl::ToUnixSeconds(absl::Now());
  return {{"id", model.name()},
          {"object", "model"},
          {"created", created},
          {"owned_by", "longleaf"},
          {"max_model_len", model.max_context()}};
}

absl::Status ListModels(Coordinator& coordinator, const HttpRequest& /*request*/,
                        ExchangePtr exchange) {
  const Json list = {{"object", "list"}, {"data", Json::array({ModelCard(coordinator.model())})}};
  exchange->Respond({.body = Dump(list)});
  return absl::OkStatus();
}

absl::Status GetModel(Coordinator& coordinator, const HttpRequest& request, ExchangePtr exchange) {
  const v1::Model model = coordinator.model();
  if (request.path.substr(kModelPath.size()) != model.name()) {
    return WithField(absl::NotFoundError(Cat("this server has only ", model.name())), "model");
  }
  exchange->Respond({.body = Dump(ModelCard(model))});
  return absl::OkStatus();
}

// `handle` either answers in time or returns the refusal.
Route GuardedRoute(Coordinator& coordinator, std::string method, std::string_view path,
                   absl::Status (*handle)(Coordinator&, const HttpRequest&, ExchangePtr)) {
  return {.method = std::move(method),
          .path = std::string(path),
          .handle =
              [&coordinator, handle](const HttpRequest& request, const ExchangePtr& exchange) {
                const absl::Status status = handle(coordinator, request, exchange);
                if (!status.ok()) exchange->Respond(Refusal(status, RequestId(request)));
              },
          .screen = [&coordinator](const HttpRequest& request) -> std::optional<HttpResponse> {
            const auto tenant = coordinator.Authenticate(request.header("authorization"));
            if (tenant.ok()) return std::nullopt;
            return Refusal(tenant.status(), RequestId(request));
          }};
}

}  // namespace

std::vector<Route> OpenAiRoutes(Coordinator& coordinator) {
  return {GuardedRoute(coordinator, "POST", "/v1/chat/completions", Complete<ParseChatCompletion>),
          GuardedRoute(coordinator, "POST", "/v1/completions", Complete<ParseCompletion>),
          GuardedRoute(coordinator, "GET", "/v1/models", ListModels),
          GuardedRoute(coordinator, "GET", kModelPath, GetModel),
          GuardedRoute(coordinator, "POST", "/tokenize", Tokenize),
          GuardedRoute(coordinator, "POST", "/detokenize", Detokenize)};
}

}  // namespace longleaf
