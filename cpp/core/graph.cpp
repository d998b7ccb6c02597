#include "core/graph.h"

namespace nonlin {

void Graph::run(std::span<const uintptr_t> addresses) {
  require(addresses.size() == slots_.size(), "expected one address for each slot");
  for (const auto& [view, slot, offset] : relocations_) {
    view->data = reinterpret_cast<void*>(addresses[slot] + offset);
  }
  for (finished_ = 0; finished_ < calls_.size(); ++finished_) calls_[finished_]();
}

/// The graph's own copy of the call, whose views must then be kept.
template <class Call, class Run>
Call& Graph::add(Call call, Run run) const {
  const auto kept = std::make_shared<Call>(std::move(call));
  calls_.emplace_back([this, kept, run] { std::invoke(run, target_, *kept); });
  return *kept;
}

template <class... Views>
void Graph::keep(Views&... views) const {
  (keep_one(views), ...);
}

void Graph::keep_one(ArrayView& view) const {
  view.shape = layouts_.emplace_back(view.shape.begin(), view.shape.end());
  view.strides = layouts_.emplace_back(view.strides.begin(), view.strides.end());
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    const uintptr_t offset = uintptr_t(view.data) - slots_[slot].address;
    if (offset <= slots_[slot].size) return relocations_.push_back({&view, slot, offset});
  }
}

void Graph::keep_one(OptionalView& view) const {
  if (view) keep(*view);
}

void Graph::keep_one(std::optional<Gradient>& gradient) const {
  if (gradient) keep(gradient->view);
}

void Graph::keep_one(BilinearLayer& layer) const {
  keep(layer.x1, layer.x2, layer.weight, layer.bias);
}

void Graph::elementwise(std::span<const Link> links) const {
  for (Link& link :
       add(std::vector(links.begin(), links.end()),
           [](const Backend& target, const auto& kept) { target.elementwise(kept); })) {
    for (OptionalView& operand : link.operands) keep(operand);
    keep(link.out, link.second_out);
  }
}

void Graph::rows(const RowCall& given) const {
  auto& call = add(given, &Backend::rows);
  keep(call.x, call.other, call.out, call.values, call.dvalues, call.weights, call.labels);
  for (OptionalView& side : call.sides) keep(side);
  for (OptionalView& sums : call.place_sums) keep(sums);
}

void Graph::lrn(const LrnCall& given) const {
  auto& call = add(given, &Backend::lrn);
  keep(call.x, call.dy, call.out);
}

void Graph::bilinear(const BilinearCall& given) const {
  auto& call = add(given, &Backend::bilinear);
  keep(call.layer, call.out);
}

void Graph::bilinear_backward(const BilinearBackwardCall& given) const {
  auto& call = add(given, &Backend::bilinear_backward);
  keep(call.layer, call.dy, call.y, call.dx1, call.dx2, call.dweight, call.dbias);
}

void Graph::copy(const ArrayView& from, const ArrayView& to) const {
  auto& [kept_from, kept_to] =
      add(std::pair(from, to),
          [](const Backend& target, const auto& call) { target.copy(call.first, call.second); });
  keep(kept_from, kept_to);
}

void Graph::matmul(const MatmulCall& given) const {
  auto& call = add(given, &Backend::matmul);
  keep(call.a, call.b, call.out);
}

}  // namespace nonlin
