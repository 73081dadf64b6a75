#include "coordinator/grpc_server.h"

#include <grpc/grpc.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/impl/codegen/server_callback_handlers.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <deque>
#include <utility>

#include "absl/time/clock.h"
#include "coordinator/access.h"
#include "coordinator/contexts/contexts.h"
#include "coordinator/executor.h"
#include "coordinator/grpc_call.h"

namespace longleaf {
namespace {

using ServerContext = grpc::CallbackServerContext;
// Takes a call whose caller has a key, and sees it to its end.
using Handler = std::function<void(GrpcCall&, Caller)>;

constexpr char kServiceName[] = "longleaf.v1.Longleaf";
// Lets the last pieces of finished calls go out.
constexpr absl::Duration kShutdownGrace = absl::Milliseconds(500);

std::string Metadata(const ServerContext& context, const char* key) {
  const auto found = context.client_metadata().find(key);
  if (found == context.client_metadata().end()) return "";
  return {found->second.data(), found->second.size()};
}

template <class Response>
Done<Response> Ending(GrpcCall& call) {
  return [&call](const absl::StatusOr<Response>& response) {
    response.ok() ? call.EndWith(*response) : call.End(response.status());
  };
}

template <class Request>
Handler WithRequest(std::function<void(GrpcCall&, const Caller&, Request)> serve) {
  return [serve](GrpcCall& call, Caller caller) {
    const auto request = std::make_shared<Request>();
    call.Read(*request, [&call, serve, caller, request](const absl::StatusOr<bool>& came) {
      if (!came.ok()) return call.End(came.status());
      if (!*came) return call.End(InvalidArgument("the call has no request"));
      serve(call, caller, std::move(*request));
    });
  };
}

template <class Target, class Result, class CallerArgument, class Request, class Response>
Handler Unary(Target& target, Result (Target::*method)(CallerArgument, Request, Done<Response>)) {
  return WithRequest<Request>([&target, method](GrpcCall& call, auto& caller, Request request) {
    const auto start = [&] {
      return (target.*method)(caller, std::move(request), Ending<Response>(call));
    };
    if constexpr (std::is_void_v<Result>) {
      start();
    } else {
      call.Follow(start());
    }
  });
}

template <class Request, class Response>
Handler Getter(Coordinator& coordinator, Response (Coordinator::*get)() const) {
  return WithRequest<Request>([&coordinator, get](GrpcCall& call, const Caller&, const Request&) {
    call.EndWith((coordinator.*get)());
  });
}

// Asks for the next piece once the last is written, which passes the client's pace on.
template <class Piece>
void WriteRest(GrpcCall& call, Stream<Piece>& stream) {
  stream.Read([&](const absl::StatusOr<std::optional<Piece>>& piece) {
    if (!piece.ok() || !piece->has_value()) return call.End(piece.status());
    call.Write(**piece, [&] { WriteRest(call, stream); });
  });
}

template <class Target, class Request, class Piece>
Handler Streaming(Target& target,
                  std::shared_ptr<Stream<Piece>> (Target::*method)(Caller, Request)) {
  return WithRequest<Request>([&target, method](GrpcCall& call, auto& caller, Request request) {
    const std::shared_ptr<Stream<Piece>> stream = (target.*method)(caller, std::move(request));
    call.Follow(stream);
    WriteRest(call, *stream);
  });
}

void ReadRest(GrpcCall& call, Upload<v1::ImportContextRequest, v1::Context>& upload) {
  const auto piece = std::make_shared<v1::ImportContextRequest>();
  call.Read(*piece, [&, piece](const absl::StatusOr<bool>& came) {
    if (!came.ok()) {
      upload.Cancel();
      return call.End(came.status());
    }
    if (!*came) return upload.Finish(Ending<v1::Context>(call));
    upload.Write(std::move(*piece), [&](const absl::Status& status) {
      status.ok() ? ReadRest(call, upload) : call.End(status);
    });
  });
}

class Service final : public grpc::Service {
 public:
  Service(Coordinator& coordinator, OpenCalls& open) : coordinator_(coordinator), open_(open) {
    Contexts& contexts = coordinator.contexts();
    Add("Generate", Unary(coordinator, &Coordinator::Generate));
    Add("GenerateStream", Streaming(coordinator, &Coordinator::GenerateStream));
    Add("Tokenize", Unary(coordinator, &Coordinator::Tokenize));
    Add("Detokenize", Unary(coordinator, &Coordinator::Detokenize));
    Add("GetModel", Getter<v1::GetModelRequest>(coordinator, &Coordinator::model));
    Add("GetCluster", Getter<v1::GetClusterRequest>(coordinator, &Coordinator::cluster));
    Add("CreateContext", Unary(contexts, &Contexts::Create));
    Add("AppendContext", Unary(contexts, &Contexts::Append));
    Add("ForkContext", Unary(contexts, &Contexts::Fork));
    Add("TruncateContext", Unary(contexts, &Contexts::Truncate));
    Add("EraseContext", Unary(contexts, &Contexts::Erase));
    Add("GetContext", Unary(contexts, &Contexts::Get));
    Add("ListContexts", Unary(contexts, &Contexts::List));
    Add("DeleteContext", Unary(contexts, &Contexts::Delete));
    Add("SaveContext", Unary(contexts, &Contexts::Save));
    Add("ExportContext", Streaming(contexts, &Contexts::Export));
    Add("ImportContext", [&contexts](GrpcCall& call, Caller caller) {
      const auto upload = contexts.Import(std::move(caller));
      call.Follow(upload);
      ReadRest(call, *upload);
    });
  }

 private:
  // As a generated service does for a raw callback method.
  void Add(const char* method, const Handler& handle) {
    namespace rpc = grpc::internal;
    const std::string& path = paths_.emplace_back(Cat("/", kServiceName, "/", method));
    AddMethod(new rpc::RpcServiceMethod(path.c_str(), rpc::RpcMethod::BIDI_STREAMING, nullptr));
    const auto start = [this, handle](ServerContext* context) {
      auto* call = new GrpcCall(*context, open_);
      absl::StatusOr<Caller> caller = Identify(*context);
      caller.ok() ? handle(*call, *std::move(caller)) : call->End(caller.status());
      return call;
    };
    MarkMethodRawCallback(static_cast<int>(paths_.size()) - 1,
                          new rpc::CallbackBidiHandler<grpc::ByteBuffer, grpc::ByteBuffer>(start));
  }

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

  Coordinator& coordinator_;
  OpenCalls& open_;
  std::deque<std::string> paths_;
};

}  // namespace

struct GrpcServer::Parts {
  explicit Parts(Coordinator& coordinator) : coordinator(coordinator) {}

  void CancelStalledCalls(absl::Duration timeout) {
    open.CancelStalled(absl::Now() - timeout);
    timer.PostAt(absl::Now() + std::min(timeout / 4, absl::Seconds(1)),
                 [this, timeout] { CancelStalledCalls(timeout); });
  }

  Coordinator& coordinator;
  OpenCalls open;
  Service service{coordinator, open};
  RunningServer running;
  Executor timer;
};

GrpcServer::GrpcServer(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}

GrpcServer::~GrpcServer() {
  parts_->coordinator.OnReadiness(nullptr);
  parts_->running.listener.reset();
  parts_->open.AwaitNone(kShutdownGrace);
  // Shutdown answers the calls that cross its GOAWAY with CANCELLED, which no client retries. With
  // its connection closed first, a client sees UNAVAILABLE.
  grpc_server_cancel_all_calls(parts_->running.server->c_server());
  parts_->running.server->Shutdown(std::chrono::system_clock::now());
}

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(Coordinator& coordinator,
                                                              const GrpcServerOptions& options) {
  auto parts = std::make_unique<Parts>(coordinator);
  grpc::ServerBuilder builder;
  builder.RegisterService(&parts->service);
  ASSIGN_OR_RETURN(parts->running, StartServer(builder, options.address, options.tls,
                                               Plane::kPublic, options.connections));
  parts->CancelStalledCalls(options.stall_timeout);
  grpc::HealthCheckServiceInterface* health = parts->running.server->GetHealthCheckService();
  health->SetServingStatus("liveness", true);
  coordinator.OnReadiness([health](bool ready) {
    for (const char* service : {"", "readiness", kServiceName}) {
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
