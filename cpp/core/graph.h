// Calls to a backend that are recorded once and run many times.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "core/backend.h"

namespace nonlin {

/// Its Backend methods record their call. One thread at a time may use it.
class Graph final : public Backend {
 public:
  /// Addresses that stand for memory which each run supplies. Any other address is taken as it is.
  struct Slot {
    uintptr_t address, size;
  };

  Graph(const Backend& target, std::vector<Slot> slots)
      : target_(target), slots_(std::move(slots)) {}

  /// Takes one address for each slot. If a call throws, the later ones do not run.
  void run(std::span<const uintptr_t> addresses);
  /// How many calls the latest run finished.
  size_t finished() const { return finished_; }

  using Backend::elementwise;
  void elementwise(std::span<const Link> links) const override;
  NL_FOR_EACH_CALL(NL_OVERRIDE_CALL)

 private:
  struct Relocation {
    ArrayView* view;
    size_t slot;
    uintptr_t offset;
  };

  template <class Call, class Run>
  Call& add(Call call, Run run) const;
  void keep(ArrayView& view) const;
  template <class Field>
  void keep(Field&& field) const;

  const Backend& target_;
  const std::vector<Slot> slots_;
  size_t finished_ = 0;
  mutable std::vector<std::function<void()>> calls_;
  mutable std::vector<Relocation> relocations_;
  mutable std::deque<std::vector<int64_t>> layouts_;
};

}  // namespace nonlin
