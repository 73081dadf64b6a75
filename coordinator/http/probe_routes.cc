#include "coordinator/http/probe_routes.h"

#include <prometheus/collectable.h>
#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <utility>

namespace longleaf {
namespace {

Route Get(std::string path, std::function<HttpResponse()> answer) {
  return {.method = "GET",
          .path = std::move(path),
          .handle = [answer = std::move(answer)](const HttpRequest& /*request*/,
                                                 const std::shared_ptr<HttpExchange>& exchange) {
            exchange->Respond(answer());
          }};
}

HttpResponse Health(const absl::Status& status) {
  if (!status.ok()) return ErrorResponse({503, std::string(status.message())});
  return {.body = R"({"status":"ok"})"};
}

HttpResponse Scrape(const std::vector<const prometheus::Collectable*>& metrics,
                    const std::map<std::string, std::string>& labels) {
  HttpResponse response{.content_type = "text/plain; version=0.0.4; charset=utf-8"};
  for (const prometheus::Collectable* source : metrics) {
    std::vector<prometheus::MetricFamily> families = source->Collect();
    for (prometheus::MetricFamily& family : families) {
      for (prometheus::ClientMetric& series : family.metric) {
        for (const auto& [name, value] : labels) series.label.push_back({name, value});
      }
    }
    response.body += prometheus::TextSerializer().Serialize(families);
  }
  return response;
}

}  // namespace

std::vector<Route> ProbeRoutes(std::function<absl::Status()> readiness,
                               std::vector<const prometheus::Collectable*> metrics,
                               const std::map<std::string, std::string>& labels) {
  return {
      Get("/health", [readiness = std::move(readiness)] { return Health(readiness()); }),
      Get("/live", [] { return Health(absl::OkStatus()); }),
      Get("/metrics", [metrics = std::move(metrics), labels] { return Scrape(metrics, labels); })};
}

}  // namespace longleaf
