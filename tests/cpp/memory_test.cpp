#include "cpu/runtime/memory.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <list>

#include "cpu/runtime/scratch.h"

namespace nonlin::cpu {
namespace {

class Memory : public testing::Test {
  void SetUp() override {
    for (size_t bytes : {1 << 20, 3 << 20}) release(allocate(bytes));  // Now these sizes recur.
    empty_cache();
    set_cache_limit(size_t{256} << 20);
  }
};

TEST_F(Memory, BlocksAreAlignedAndWasteAtMostAnEighth) {
  for (size_t bytes : {0, 1, 1000, 65537, (2 << 20) - 1, 2 << 20, (5 << 20) + 1}) {
    void* data = allocate(bytes);
    ASSERT_NE(data, nullptr);
    EXPECT_EQ(uintptr_t(data) % (bytes >= (2 << 20) ? 2 << 20 : 64), 0u);
    EXPECT_GE(capacity_of(data), bytes);
    EXPECT_LE(capacity_of(data), bytes + bytes / 8 + 64);
    std::memset(data, 1, capacity_of(data));
    release(data);
  }
}

TEST_F(Memory, TheLongestUnusedBlockGoesFirst) {
  set_cache_limit(2 << 20);
  void* blocks[] = {allocate(1 << 20), allocate(1 << 20), allocate(1 << 20)};
  for (void* block : blocks) release(block);
  EXPECT_EQ(cached_bytes(), 2u << 20);
  EXPECT_EQ(allocate(1 << 20), blocks[2]);
  EXPECT_EQ(allocate(1 << 20), blocks[1]);
  EXPECT_EQ(cached_bytes(), 0u);
  release(blocks[1]);
  release(blocks[2]);
}

TEST_F(Memory, ABlockOverTheLimitEvictsNothing) {
  set_cache_limit(2 << 20);
  release(allocate(1 << 20));
  release(allocate(3 << 20));
  EXPECT_EQ(cached_bytes(), 1u << 20);
}

TEST_F(Memory, FailureEmptiesTheCacheAndGivesNull) {
  release(allocate(1 << 20));
  EXPECT_EQ(allocate(size_t{1} << 62), nullptr);
  EXPECT_EQ(cached_bytes(), 0u);
  EXPECT_EQ(allocate(SIZE_MAX), nullptr);
}

TEST_F(Memory, ScratchThatIsAliveTogetherIsAlignedAndApart) {
  // Far more than a thread's own room, with some that end early.
  std::list<Scratch<int>> alive;
  const auto length = [](int number) { return 1 + number * 331 % 2500; };
  for (int round = 0; round < 2; ++round, alive.clear()) {
    for (int number = 0; number < 40; ++number) {
      int* const data = alive.emplace_back(1, length(number))[0];
      EXPECT_EQ(uintptr_t(data) % 64, 0u);
      std::fill_n(data, length(number), number);
      if (number == 3) alive.pop_front();
      std::fill_n(Scratch<int>(1, 100)[0], 100, -1);
    }
    int number = 1;
    for (const Scratch<int>& each : alive) {
      EXPECT_EQ(std::count(each[0], each[0] + length(number), number), length(number));
      ++number;
    }
  }
}

}  // namespace
}  // namespace nonlin::cpu
