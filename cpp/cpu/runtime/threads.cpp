#include "cpu/runtime/threads.h"

#include <dlfcn.h>
#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "cpu/runtime/float_mode.h"
#include "cpu/runtime/interrupt.h"

namespace nonlin::cpu {
namespace {

std::atomic<int> thread_count = 1;
std::atomic<bool> shares_team = false;
thread_local int thread_limit = kMaxThreads;
/// The scope of the call whose task this thread is running.
thread_local const Interruptible* running = nullptr;

// Linking to it would fail beside a PyTorch that has loaded an older libgomp, as 2.4 does.
const auto end_workers =
    reinterpret_cast<int (*)(omp_pause_resource_t)>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));
bool has_lost_workers = false;

// Otherwise libgomp waits for ever, in a forked child, for workers that the child does not have.
// The pool is shared with any other user of OpenMP, so this cannot wait until we have used it.
[[maybe_unused]] const int fork_handler = pthread_atfork(
    [] {
      if (end_workers) end_workers(omp_pause_soft);
    },
    nullptr, [] { has_lost_workers = !end_workers; });

int team_size() {
  return shares_team && omp_get_max_threads() > 1 ? omp_get_max_threads() : thread_count.load();
}

}  // namespace

void share_openmp_team() { shares_team = true; }

void set_num_threads(int count) { thread_count = std::clamp(count, 1, kMaxThreads); }
int num_threads() { return thread_count; }
int limit_threads(int limit) { return std::exchange(thread_limit, std::max(limit, 1)); }
int openmp_cpus() { return omp_get_num_procs(); }

int part_count(int64_t count, int64_t min_per_part) {
  if (count < 2 * min_per_part || has_lost_workers || omp_in_parallel()) return 1;
  return int(std::min<int64_t>(
      {num_threads(), thread_limit, team_size(), count / std::max<int64_t>(min_per_part, 1)}));
}

void run_parts(int64_t count, int parts, PartTask task, const void* context) {
  Interruptible* const scope = Interruptible::current();
  const auto run = [&](int part, int64_t begin, int64_t end) {
    const DefaultFloatMode mode;
    Interruptible* const own = std::exchange(Interruptible::current(), scope);
    const Interruptible* const outer = std::exchange(running, scope);
    task(context, part, begin, end);
    running = outer;
    Interruptible::current() = own;
  };
  if (parts == 1) {
    run(0, 0, count);
  } else {
    const auto start = [&](int64_t part) {
      return count / parts * part + std::min(part, count % parts);
    };
    // The team is always whole: libgomp ends the workers that a smaller team leaves out, and the
    // next large call would have to start them again.
#pragma omp parallel for num_threads(team_size()) schedule(static, 1)
    for (int part = 0; part < parts; ++part) run(part, start(part), start(part + 1));
  }
  // A loop inside another's task must not throw.
  if (scope && scope->has_stopped() && running != scope) throw Interrupted();
}

}  // namespace nonlin::cpu
