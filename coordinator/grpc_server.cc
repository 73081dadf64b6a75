#include "coordinator/grpc_server.h"

#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <utility>

#include "absl/time/clock.h"
#include "coordinator/access.h"
#include "coordinator/contexts/contexts.h"
#include "proto/longleaf.grpc.pb.h"

namespace longleaf {
namespace {

using ServerContext = grpc::CallbackServerContext;

// Lets the last pieces of finished calls go out.
constexpr absl::Duration kShutdownGrace = absl::Milliseconds(500);

std::string Metadata(const ServerContext& context, const char* key) {
  const auto found = context.client_metadata().find(key);
  if (found == context.client_metadata().end()) return "";
  return {found->second.data(), found->second.size()};
}

// Puts what a status carries into the trailers, and its field in front of its message.
grpc::Status Publish(const absl::Status& status, ServerContext& context) {
  if (const auto wait = RetryHintOf(status)) {
    context.AddTrailingMetadata("grpc-retry-pushback-ms", Cat(absl::ToInt64Milliseconds(*wait)));
  }
  const std::string field = FieldOf(status);
  if (field.empty()) return ToGrpc(status);
  context.AddTrailingMetadata("longleaf-field", field);
  return ToGrpc(Annotate(status, field));
}

// gRPC calls OnCancel and OnDone only after the method that made a reactor has returned it.
class UnaryReactor final : public grpc::ServerUnaryReactor {
 public:
  void OnCancel() override {
    if (call) call->Cancel();
  }
  void OnDone() override { delete this; }

  std::shared_ptr<Call> call;
};

// Asks for the next piece once the last is written, which passes the client's pace on.
template <class Piece>
class WriteReactor final : public grpc::ServerWriteReactor<Piece> {
 public:
  WriteReactor(ServerContext& context, absl::StatusOr<std::shared_ptr<Stream<Piece>>> stream)
      : context_(context), stream_(stream.value_or(nullptr)) {
    stream.ok() ? ReadNext() : this->Finish(Publish(stream.status(), context));
  }

  void OnWriteDone(bool ok) override {
    if (!ok) stream_->Cancel();
    ReadNext();
  }
  void OnCancel() override {
    if (stream_) stream_->Cancel();
  }
  void OnDone() override { delete this; }

 private:
  void ReadNext() {
    stream_->Read([this](absl::StatusOr<std::optional<Piece>> piece) {
      if (!piece.ok() || !piece->has_value())
        return this->Finish(Publish(piece.status(), context_));
      piece_ = **std::move(piece);
      this->StartWrite(&piece_);
    });
  }

  ServerContext& context_;
  const std::shared_ptr<Stream<Piece>> stream_;
  Piece piece_;
};

class ImportReactor final : public grpc::ServerReadReactor<v1::ImportContextRequest> {
 public:
  using UploadPtr = std::shared_ptr<Upload<v1::ImportContextRequest, v1::Context>>;

  ImportReactor(ServerContext& context, v1::Context& response, absl::StatusOr<UploadPtr> upload)
      : context_(context), response_(response), upload_(upload.value_or(nullptr)) {
    ReadNext(upload.status());
  }

  void OnReadDone(bool ok) override {
    if (ok) return upload_->Write(std::move(piece_), [this](auto status) { ReadNext(status); });
    if (context_.IsCancelled()) upload_->Cancel();
    upload_->Finish([this](absl::StatusOr<v1::Context> context) {
      if (context.ok()) response_.Swap(&*context);
      Finish(Publish(context.status(), context_));
    });
  }
  void OnCancel() override {
    if (upload_) upload_->Cancel();
  }
  void OnDone() override { delete this; }

 private:
  void ReadNext(const absl::Status& status) {
    status.ok() ? StartRead(&piece_) : Finish(Publish(status, context_));
  }

  ServerContext& context_;
  v1::Context& response_;
  const UploadPtr upload_;
  v1::ImportContextRequest piece_;
};

class Service final : public v1::Longleaf::CallbackService {
 public:
  explicit Service(Coordinator& coordinator) : coordinator_(coordinator) {}

 private:
  using Reactor = grpc::ServerUnaryReactor;

  absl::StatusOr<Caller> Identify(ServerContext& context) const {
    ASSIGN_OR_RETURN(std::string tenant,
                     coordinator_.Authenticate(Metadata(context, "authorization")));
    const bool open_ended = context.deadline() == std::chrono::system_clock::time_point::max();
    Caller caller = Tidy(
        {std::move(tenant), Metadata(context, "x-request-id"), Metadata(context, "traceparent"),
         open_ended ? absl::InfiniteFuture() : absl::FromChrono(context.deadline())});
    context.AddInitialMetadata("x-request-id", caller.request_id);
    return caller;
  }

  // `start` takes the caller and the callback, and returns the call or null.
  template <class Response, class Start>
  Reactor* Unary(ServerContext* context, Response* response, Start start) {
    auto* reactor = new UnaryReactor;
    const Done<Response> done = [=](absl::StatusOr<Response> result) {
      if (result.ok()) response->Swap(&*result);
      reactor->Finish(Publish(result.status(), *context));
    };
    if (absl::StatusOr<Caller> caller = Identify(*context); caller.ok()) {
      reactor->call = start(*std::move(caller), done);
    } else {
      done(caller.status());
    }
    return reactor;
  }

  template <class Request, class Response>
  Reactor* ToContexts(ServerContext* context, const Request* request, Response* response,
                      Contexts::CallPtr (Contexts::*method)(Caller, Request, Done<Response>)) {
    return Unary(context, response, [&](Caller caller, const Done<Response>& done) {
      return (coordinator_.contexts().*method)(std::move(caller), *request, done);
    });
  }

  // What `start` returns for the caller, if that has a key.
  template <class Start>
  auto Open(ServerContext* context, Start start) -> absl::StatusOr<decltype(start(Caller()))> {
    ASSIGN_OR_RETURN(const Caller caller, Identify(*context));
    return start(caller);
  }

  Reactor* Generate(ServerContext* context, const v1::GenerateRequest* request,
                    v1::GenerateResponse* response) override {
    return Unary(context, response, [&](const Caller& caller, const auto& done) {
      return coordinator_.Generate(caller, *request, done);
    });
  }

  grpc::ServerWriteReactor<v1::GenerateResponse>* GenerateStream(
      ServerContext* context, const v1::GenerateRequest* request) override {
    const auto start = [&](const Caller& caller) {
      return coordinator_.GenerateStream(caller, *request);
    };
    return new WriteReactor<v1::GenerateResponse>(*context, Open(context, start));
  }

  Reactor* Tokenize(ServerContext* context, const v1::TokenizeRequest* request,
                    v1::TokenizeResponse* response) override {
    return Unary(context, response, [&](const Caller&, const auto& done) {
      coordinator_.Tokenize(*request, done);
      return nullptr;
    });
  }

  Reactor* Detokenize(ServerContext* context, const v1::DetokenizeRequest* request,
                      v1::DetokenizeResponse* response) override {
    return Unary(context, response, [&](const Caller&, const auto& done) {
      coordinator_.Detokenize(*request, done);
      return nullptr;
    });
  }

  Reactor* GetModel(ServerContext* context, const v1::GetModelRequest* /*request*/,
                    v1::Model* response) override {
    return Unary(context, response, [&](const Caller&, const auto& done) {
      done(coordinator_.model());
      return nullptr;
    });
  }

  Reactor* GetCluster(ServerContext* context, const v1::GetClusterRequest* /*request*/,
                      v1::Cluster* response) override {
    return Unary(context, response, [&](const Caller&, const auto& done) {
      done(coordinator_.cluster());
      return nullptr;
    });
  }

  Reactor* CreateContext(ServerContext* context, const v1::CreateContextRequest* request,
                         v1::Context* response) override {
    return ToContexts(context, request, response, &Contexts::Create);
  }

  Reactor* AppendContext(ServerContext* context, const v1::AppendContextRequest* request,
                         v1::Context* response) override {
    return ToContexts(context, request, response, &Contexts::Append);
  }

  Reactor* ForkContext(ServerContext* context, const v1::ForkContextRequest* request,
                       v1::Context* response) override {
    return ToContexts(context, request, response, &Contexts::Fork);
  }

  Reactor* TruncateContext(ServerContext* context, const v1::TruncateContextRequest* request,
                           v1::Context* response) override {
    return ToContexts(context, request, response, &Contexts::Truncate);
  }

  Reactor* EraseContext(ServerContext* context, const v1::EraseContextRequest* request,
                        v1::Context* response) override {
    return ToContexts(context, request, response, &Contexts::Erase);
  }

  Reactor* GetContext(ServerContext* context, const v1::GetContextRequest* request,
                      v1::Context* response) override {
    return ToContexts(context, request, response, &Contexts::Get);
  }

  Reactor* ListContexts(ServerContext* context, const v1::ListContextsRequest* request,
                        v1::ListContextsResponse* response) override {
    return ToContexts(context, request, response, &Contexts::List);
  }

  Reactor* DeleteContext(ServerContext* context, const v1::DeleteContextRequest* request,
                         v1::DeleteContextResponse* response) override {
    return ToContexts(context, request, response, &Contexts::Delete);
  }

  Reactor* SaveContext(ServerContext* context, const v1::SaveContextRequest* request,
                       v1::Context* response) override {
    return ToContexts(context, request, response, &Contexts::Save);
  }

  grpc::ServerWriteReactor<v1::ContextBytes>* ExportContext(
      ServerContext* context, const v1::ExportContextRequest* request) override {
    const auto start = [&](const Caller& caller) {
      return coordinator_.contexts().Export(caller, *request);
    };
    return new WriteReactor<v1::ContextBytes>(*context, Open(context, start));
  }

  grpc::ServerReadReactor<v1::ImportContextRequest>* ImportContext(ServerContext* context,
                                                                   v1::Context* response) override {
    const auto start = [&](const Caller& caller) { return coordinator_.contexts().Import(caller); };
    return new ImportReactor(*context, *response, Open(context, start));
  }

  Coordinator& coordinator_;
};

}  // namespace

struct GrpcServer::Parts {
  explicit Parts(Coordinator& coordinator) : coordinator(coordinator), service(coordinator) {}

  Coordinator& coordinator;
  Service service;
  RunningServer running;
};

GrpcServer::GrpcServer(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}

GrpcServer::~GrpcServer() {
  parts_->coordinator.OnReadiness(nullptr);
  parts_->running.server->Shutdown(absl::ToChronoTime(absl::Now() + kShutdownGrace));
}

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(Coordinator& coordinator,
                                                              const GrpcServerOptions& options) {
  auto parts = std::make_unique<Parts>(coordinator);
  grpc::ServerBuilder builder;
  builder.RegisterService(&parts->service);
  ASSIGN_OR_RETURN(parts->running,
                   StartServer(builder, options.address, options.tls, Plane::kPublic));
  grpc::HealthCheckServiceInterface* health = parts->running.server->GetHealthCheckService();
  health->SetServingStatus("liveness", true);
  coordinator.OnReadiness([health](bool ready) {
    for (const char* service : {"", "readiness", v1::Longleaf::service_full_name()}) {
      health->SetServingStatus(service, ready);
    }
  });
  return std::unique_ptr<GrpcServer>(new GrpcServer(std::move(parts)));
}

int GrpcServer::port() const { return parts_->running.port; }

std::shared_ptr<grpc::Channel> GrpcServer::InProcessChannel() {
  return MakeInProcessChannel(*parts_->running.server);
}

}  // namespace longleaf
