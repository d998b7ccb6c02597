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

void Graph::keep(ArrayView& view) const {
  view.shape = layouts_.emplace_back(view.shape.begin(), view.shape.end());
  view.strides = layouts_.emplace_back(view.strides.begin(), view.strides.end());
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    const uintptr_t offset = uintptr_t(view.data) - slots_[slot].address;
    if (offset <= slots_[slot].size) return relocations_.push_back({&view, slot, offset});
  }
}

/// Keeps every view within the field.
template <class Field>
void Graph::keep(Field&& field) const {
  if constexpr (requires { field.field; }) {
    keep(field.field);
  } else if constexpr (requires { field.has_value(); }) {
    if (field) keep(*field);
  } else if constexpr (std::is_array_v<std::remove_reference_t<Field>>) {
    for (auto& each : field) keep(each);
  } else if constexpr (HasFields<std::remove_reference_t<Field>>) {
    field.fields([&](auto&&... inner) { (keep(inner), ...); });
  }
}

void Graph::elementwise(std::span<const Link> links) const {
  for (Link& link :
       add(std::vector(links.begin(), links.end()),
           [](const Backend& target, const auto& kept) { target.elementwise(kept); })) {
    keep(link.operands), keep(link.out), keep(link.second_out);
  }
}

#define NL_RECORD_CALL(method, Call, what) \
  void Graph::method(const Call& call) const { keep(add(call, &Backend::method)); }
NL_FOR_EACH_CALL(NL_RECORD_CALL)

}  // namespace nonlin
