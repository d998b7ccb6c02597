#include "cpu/runtime/threads.h"

#include <atomic>
#include <cfenv>

#include "support.h"

namespace nonlin::test {
namespace {

TEST(Threads, RangesCoverEachIndexOnce) {
  for (int threads : {1, 2, 5}) {
    cpu::set_num_threads(threads);
    for (int64_t count : {0, 1, 19, 20, 37, 1001}) {
      std::vector<int> visits(count);
      std::atomic<int> ranges = 0;
      cpu::parallel_for(count, cpu::part_count(count, 10), [&](int, int64_t begin, int64_t end) {
        ++ranges;
        for (int64_t i = begin; i < end; ++i) ++visits[i];
      });
      EXPECT_EQ(visits, std::vector<int>(count, 1));
      EXPECT_EQ(ranges, std::clamp<int64_t>(count / 10, 1, threads));
    }
  }
}

TEST(Threads, TheCallersRoundingModeIsSetAsideAndRestored) {
  const std::vector<float> x = uniform<float>(100000, -5, 5);
  const ElementwiseOp op{op_index("gelu"), {}};
  const std::vector<float> expected = run(op, Pass::forward, x);
  volatile float one = 1, tiny = 1e-30f;
  std::fesetround(FE_UPWARD);
  for (int threads : {1, 3}) {
    cpu::set_num_threads(threads);
    EXPECT_TRUE(same_bits(run(op, Pass::forward, x), expected));
    EXPECT_GT(one + tiny, 1);
  }
  std::fesetround(FE_TONEAREST);
}

}  // namespace
}  // namespace nonlin::test
