#include "coordinator/http/relay.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"

namespace longleaf {
namespace {

// While a long prompt is read, comments this far apart keep proxies from timing out.
constexpr absl::Duration kProgressInterval = absl::Seconds(5);
// More than this takes too long to print on the I/O thread or on one of gRPC's.
constexpr size_t kLargeBytes = 32 << 10;
// The most that is printed at once. Its JSON is several times as large.
constexpr size_t kMaxPrintedBytes = 64 << 20;

// A choice's only call, which came whole, becomes the one piece that the writers stream.
void AddCallPieces(v1::GenerateResponse& piece) {
  for (v1::Choice& choice : *piece.mutable_choices()) {
    for (const v1::ToolCall& call : choice.tool_calls()) {
      v1::ToolCallPiece& all = *choice.add_tool_call_pieces();
      all.set_id(call.id());
      all.set_name(call.name());
      all.set_arguments(call.arguments_json());
    }
  }
}

// Kept alive by the callbacks that it has given out.
class Pump : public std::enable_shared_from_this<Pump> {
 public:
  Pump(Completion completion, int choices, bool one_call, ErrorShape error_shape,
       const std::string& id, std::shared_ptr<HttpExchange> exchange,
       std::vector<std::shared_ptr<AnswerStream>> streams)
      : stream_(completion.stream),
        choices_(choices),
        one_call_(one_call),
        names_(completion.names),
        error_shape_(error_shape),
        id_(id),
        exchange_(std::move(exchange)),
        streams_(std::move(streams)),
        writer_(std::move(completion.writer)),
        answers_(streams_.size()),
        open_(streams_.size()) {}

  void Start() {
    exchange_->OnAbandoned([self = shared_from_this()] { self->Cancel(); });
    for (size_t prompt = 0; prompt < streams_.size(); ++prompt) Read(prompt);
  }

 private:
  using Next = absl::StatusOr<std::optional<v1::GenerateResponse>>;

  void Read(size_t prompt) {
    streams_[prompt]->Read([this, self = shared_from_this(), prompt](Next next) {
      if (!next.ok()) return Fail(next.status());
      if (!*next) return Finish();
      if ((unprinted_bytes_ += PrintedBytes(**next)) > kMaxPrintedBytes) {
        return Fail(InvalidField("n",
                                 "the answer is too large to send at once; stream it, or ask "
                                 "for fewer choices or log-probabilities"));
      }
      stream_ ? Send(prompt, **std::move(next)) : Keep(prompt, **std::move(next));
    });
  }

  // Every choice repeats the prompt's scores.
  size_t PrintedBytes(const v1::GenerateResponse& piece) const {
    size_t bytes = piece.ByteSizeLong();
    for (const v1::TokenLogprob& score : piece.prompt_logprobs()) {
      bytes += (choices_ - 1) * score.ByteSizeLong();
    }
    return bytes;
  }

  void Keep(size_t prompt, v1::GenerateResponse piece) {
    {
      const absl::MutexLock lock(&mutex_);
      Fold(std::move(piece), answers_[prompt]);
    }
    Read(prompt);
  }

  void Send(size_t prompt, v1::GenerateResponse piece) {
    if (one_call_) AddCallPieces(piece);
    // The prompt's scores and ids come early, and are printed with the first choice.
    const size_t bytes = piece.choices().empty() ? 0 : unprinted_bytes_.exchange(0);
    Print(bytes, [this, self = shared_from_this(), prompt, piece = std::move(piece)] {
      const absl::MutexLock lock(&mutex_);
      if (ended_) return;
      if (!std::exchange(begun_, true)) {
        HttpHeaders headers = IdHeaders(id_);
        headers.emplace_back("Cache-Control", "no-cache");
        headers.emplace_back("X-Accel-Buffering", "no");
        exchange_->BeginStream(
            {.content_type = "text/event-stream", .headers = std::move(headers)});
      }
      exchange_->Write(ProgressComment(piece) + writer_->Events(prompt, piece),
                       [self, prompt] { self->Read(prompt); });
    });
  }

  std::string ProgressComment(const v1::GenerateResponse& piece) {
    if (!piece.has_progress() || absl::Now() < last_comment_ + kProgressInterval) return "";
    last_comment_ = absl::Now();
    return Cat(": read ", piece.progress().read_tokens(), " of ", piece.progress().prompt_tokens(),
               " prompt tokens\n\n");
  }

  void Finish() {
    const absl::MutexLock lock(&mutex_);
    if (--open_ > 0 || std::exchange(ended_, true)) return;
    // Every stream has ended, so nothing else touches the answers or the writer.
    Print(unprinted_bytes_ + writer_->kept_bytes(), [this, self = shared_from_this()] {
      if (!stream_) {
        return exchange_->Respond({.headers = IdHeaders(id_), .body = writer_->Whole(answers_)});
      }
      exchange_->Write(writer_->LastEvents(), nullptr);
      exchange_->EndStream();
    });
  }

  void Fail(const absl::Status& error) {
    {
      const absl::MutexLock lock(&mutex_);
      if (std::exchange(ended_, true)) return;
      const HttpError failure = ToHttpError(WithHttpField(error, names_), id_);
      if (begun_) {
        exchange_->Write(writer_->ErrorEvents(failure), nullptr);
        exchange_->EndStream();
      } else {
        exchange_->Respond(ErrorResponse(failure, error_shape_));
      }
    }
    Cancel();
  }

  void Cancel() {
    for (const auto& stream : streams_) stream->Cancel();
  }

  void Print(size_t bytes, std::function<void()> print) {
    bytes > kLargeBytes ? exchange_->Offload(std::move(print)) : print();
  }

  const bool stream_;
  const int choices_;  // For each prompt.
  const bool one_call_;
  const FieldNames names_;
  const ErrorShape error_shape_;
  const std::string id_;
  const std::shared_ptr<HttpExchange> exchange_;
  const std::vector<std::shared_ptr<AnswerStream>> streams_;
  std::atomic<size_t> unprinted_bytes_ = 0;

  absl::Mutex mutex_;  // Never held while calling a stream, which may call straight back.
  const std::unique_ptr<AnswerWriter> writer_;
  std::vector<v1::GenerateResponse> answers_;  // Unless streaming.
  size_t open_;
  bool begun_ = false;
  bool ended_ = false;
  absl::Time last_comment_ = absl::Now();
};

}  // namespace

void Relay(Completion completion, ErrorShape error_shape, const std::string& request_id,
           std::shared_ptr<HttpExchange> exchange,
           const std::function<std::shared_ptr<AnswerStream>(v1::GenerateRequest)>& start) {
  const int choices = std::max(completion.requests.front().n(), 1);
  // Pieces cannot be taken back, so a malformed call and then a good one would stream as two.
  const v1::Chat& chat = completion.requests.front().chat();
  const bool one_call = chat.has_parallel_tool_calls() && !chat.parallel_tool_calls();
  std::vector<std::shared_ptr<AnswerStream>> streams;
  for (v1::GenerateRequest& request : completion.requests) {
    request.set_return_tool_call_pieces(completion.stream && !one_call);
    streams.push_back(start(std::move(request)));
  }
  std::make_shared<Pump>(std::move(completion), choices, one_call, error_shape, request_id,
                         std::move(exchange), std::move(streams))
      ->Start();
}

}  // namespace longleaf
