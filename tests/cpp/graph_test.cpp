#include "core/graph.h"

#include "support.h"

namespace nonlin::test {
namespace {

NL_ON_EVERY_ISA(Chain);

Kernel kernel(const char* name, Pass pass = Pass::forward) { return {{op_index(name), {}}, pass}; }

TEST_P(Chain, HasTheBitsOfItsLinks) {
  // The last is long enough to bypass the caches.
  for (int64_t count : {0, 1, 63, 1025, 70001, 3000001}) {
    const std::vector<float> x = uniform<float>(count, -3, 3), b = uniform<float>(count, 1, 2, 1);
    std::vector<float> quotients = run(kernel("tanh").op, Pass::forward, x);
    for (int64_t i = 0; i < count; ++i) quotients[i] = b[i] / quotients[i];

    Guarded<float> first(x), second(b), out(count);
    Link links[] = {{kernel("tanh"), {first.view()}},
                    {kernel("divide", Pass::binary), {second.view(), {}}},
                    {kernel("abs"), {}, out.view()}};
    cpu::backend().elementwise(links);
    EXPECT_TRUE(same_bits(out.values(), run(kernel("abs").op, Pass::forward, quotients))) << count;
    links[2].out = second.view();
    cpu::backend().elementwise(links);
    EXPECT_TRUE(same_bits(second.values(), out.values())) << count;
  }
}

TEST_P(Chain, GivesSeveralResults) {
  for (int64_t count : {1, 1025, 70001, 3000001}) {
    const std::vector<float> x = uniform<float>(count, -3, 3);
    const std::vector<float> tanh = run(kernel("tanh").op, Pass::forward, x);
    Guarded<float> input(x), first(count), second(count), third(count);
    const Link links[] = {{kernel("tanh"), {input.view()}, first.view()},
                          {kernel("abs"), {}, second.view()},
                          {kernel("exp"), {input.view()}, third.view()}};
    cpu::backend().elementwise(links);
    EXPECT_TRUE(same_bits(first.values(), tanh)) << count;
    EXPECT_TRUE(same_bits(second.values(), run(kernel("abs").op, Pass::forward, tanh))) << count;
    EXPECT_TRUE(same_bits(third.values(), run(kernel("exp").op, Pass::forward, x))) << count;
  }
}

TEST_P(Chain, RefusesWhatItCannotRun) {
  Guarded<float> x(std::vector<float>(3, 1));
  const std::vector<Link> too_many(kMaxLinks + 1, {kernel("exp"), {x.view()}, x.view()});
  const Link headless{kernel("exp"), {}, x.view()}, tailless{kernel("exp"), {x.view()}};
  EXPECT_THROW(cpu::backend().elementwise(too_many), std::invalid_argument);
  EXPECT_THROW(cpu::backend().elementwise({&headless, 1}), std::invalid_argument);
  EXPECT_THROW(cpu::backend().elementwise({&tailless, 1}), std::invalid_argument);
  EXPECT_THROW(cpu::backend().elementwise({}), std::invalid_argument);
  EXPECT_EQ(x.values(), std::vector<float>(3, 1));
}

TEST(Graph, RunsOnTheMemoryOfEachRun) {
  constexpr uintptr_t kSlot = uintptr_t{1} << 62;
  Guarded<double> total(1);
  Graph graph(cpu::backend(), {{kSlot, 4 * sizeof(double)}});
  {
    Guarded<double> gone(3);
    ArrayView tail = gone.view();
    tail.data = reinterpret_cast<void*>(kSlot + sizeof(double));
    graph.elementwise(kernel("square").op, Pass::forward, {&tail, 1}, tail);
    graph.rows(sum_call(1, 1, tail, total.view()));
  }
  for (double last : {4.0, 5.0}) {
    Guarded<double> memory(std::vector<double>{-1, 2, 3, last});
    const uintptr_t address = uintptr_t(memory.data());
    graph.run({&address, 1});
    EXPECT_EQ(memory.values(), (std::vector<double>{-1, 4, 9, last * last}));
    EXPECT_EQ(total.values()[0], 13 + last * last);
    EXPECT_EQ(graph.finished(), 2u);
  }
  EXPECT_THROW(graph.run({}), std::invalid_argument);
}

}  // namespace
}  // namespace nonlin::test
