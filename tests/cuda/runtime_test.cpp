// Devices, streams, memory and graphs.
#include <optional>
#include <thread>

#include "cuda/graph.h"
#include "cuda/kernels/strided.h"
#include "cuda/runtime/memory.h"
#include "support.h"

namespace nonlin::test {
namespace {

using Log = std::vector<simulation::Event>;

cudaStream_t stream(uintptr_t number) { return reinterpret_cast<cudaStream_t>(number); }

/// Calls every method of a backend, with each result going into the next.
struct Everything {
  const Array a{DType::float16, {4, 4}, Placement::scattered}, b{DType::float16, {4, 4}};
  const Array weight{DType::float16, {4, 4, 4}, Placement::packed, uniform(64, -1, 1)};
  const Array labels{DType::int64, {4}, Placement::packed, {0, 3, 1, 2}};
  const Array loss{DType::float16, {}, Placement::packed, {1}}, sums{DType::float16, {4}};

  void queue(int device, cudaStream_t on, const Array& x) const {
    cuda::load_cublas("");
    cuda::load_cudnn("");
    const auto ours = cuda::make_backend(device, on);
    const Link link{{op_named("gelu"), Pass::forward}, {a}, b};
    ours->copy({x, a});
    ours->elementwise({&link, 1});
    apply(*cuda::make_cudnn_backend(device, on), op_named("tanh"), Pass::first, {a, b}, a);
    ours->lrn({1, 1, 1, 1, 0, 1, 0.75, a, {}, b});
    ours->bilinear({{4, b, x, weight, {}}, {}, a});
    ours->bilinear_backward(
        {{4, a, x, weight, {}}, DType::float32, x, {}, {}, Gradient{b, false}, {}, {}, {}});
    ours->rows(softmax_call(false, false, 1, b, {}, a));
    ours->matmul({a, x, b});
    ours->rows(loss_call(b, labels, {}, -100, 0, Reduction::mean, {}, loss, a));
    ours->rows(sum_call(1, 1, a, sums));
  }
};

TEST(GpuRuntime, WorkGoesToItsDeviceAndStreamAndNeverWaits) {
  const Everything everything;
  simulation::take_log();
  everything.queue(1, stream(77),
                   Array(DType::float16, {4, 4}, Placement::packed, uniform(16, 1, 2)));
  const Log log = simulation::take_log();
  EXPECT_GT(log.size(), 10u);
  EXPECT_EQ(log, Log(log.size(), {"launch", 1, 77}));
}

TEST(GpuRuntime, TheCallersContextComesBackAndNoOtherIsMade) {
  const Array x(DType::float16, {4, 4}, Placement::packed, uniform(16, 1, 2));
  std::thread([&] {
    simulation::take_contexts();
    Everything().queue(1, stream(77), x);
    cuda::Memory(1, 8);
    EXPECT_EQ(simulation::take_contexts(), std::set{1});
    int device = -1;
    cudaSetDevice(0);
    Everything().queue(1, stream(77), x);
    cudaGetDevice(&device);
    EXPECT_EQ(device, 0);
  }).join();
}

TEST(GpuRuntime, AGraphReplaysEveryMethodOnNewValues) {
  const Everything plain, captured;
  const Array x(DType::float16, {4, 4});
  simulation::take_log();
  const cuda::Graph graph(1, [&](cudaStream_t on) { captured.queue(1, on, x); });
  EXPECT_EQ(simulation::take_log(), Log());
  for (unsigned seed : {1, 2}) {
    cpu::backend().copy(
        {Array(DType::float16, {4, 4}, Placement::packed, uniform(16, 1, 2, seed)), x});
    graph.launch();
    EXPECT_EQ(simulation::take_log(), Log({{"launch", 1, 1}}));
    plain.queue(0, cudaStreamLegacy, x);
    simulation::take_log();
    EXPECT_FALSE(std::isnan(plain.a.values()[0]));
    EXPECT_TRUE(agree(captured.a, plain.a.values()));
    EXPECT_TRUE(agree(captured.sums, plain.sums.values()));
  }
}

TEST(GpuRuntime, AFailedRecordingEndsTheCapture) {
  EXPECT_THROW(cuda::Graph(0, [](cudaStream_t) { throw std::range_error(""); }), std::range_error);
  EXPECT_THROW(cuda::Graph(0, [](cudaStream_t on) { cudaStreamSynchronize(on); }), BackendError);
  EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
}

TEST(GpuRuntime, SharedMemoryIsSetAsideUntilAnAllocationCanWaitForIt) {
  simulation::take_log();
  cuda::Memory(1, cuda::kMostSetAside).share();
  EXPECT_EQ(simulation::bytes_in_use(), cuda::kMostSetAside);
  const cuda::Graph graph(0, [](cudaStream_t) { cuda::Memory(1, 8); });
  EXPECT_EQ(simulation::take_log(), Log());
  cuda::Memory(1, 8);
  EXPECT_EQ(simulation::take_log(), Log({{"synchronize", 1, 0}}));
  EXPECT_EQ(simulation::bytes_in_use(), 0u);
}

TEST(GpuRuntime, WhatIsSetAsideIsFreedBeforeMemoryRunsOut) {
  cuda::Memory(1, 8).share();
  EXPECT_NO_THROW(cuda::Memory(1, size_t{16} << 30));
}

/// Whether another library's capture, in the global mode, is still good after that.
bool survives_a_capture(unsigned stream_flags, const std::function<void()>& meanwhile) {
  cudaStream_t theirs;
  cudaGraph_t graph = nullptr;
  cudaStreamCreateWithFlags(&theirs, stream_flags);
  cudaStreamBeginCapture(theirs, cudaStreamCaptureModeGlobal);
  meanwhile();
  const cudaError_t status = cudaStreamEndCapture(theirs, &graph);
  cudaGraphDestroy(graph);
  return status == cudaSuccess;
}

// PyTorch's streams do not block, and CuPy's do.
TEST(GpuRuntime, WhatDiesDuringAnotherLibrarysCaptureNeitherLeaksNorSpoilsIt) {
  for (unsigned flags : {cudaStreamNonBlocking, cudaStreamDefault}) {
    std::optional<cuda::Memory> memory(std::in_place, 1, 8);
    std::optional<cuda::Graph> graph(std::in_place, 1, [](cudaStream_t) {});
    std::optional<cuda::Milestone> milestone;
    const cuda::Queue queue(1, stream(77));
    void* scratch = queue.allocate(8);
    EXPECT_TRUE(survives_a_capture(flags, [&] { memory.reset(); }));
    EXPECT_TRUE(survives_a_capture(flags, [&] { graph.reset(); }));
    EXPECT_TRUE(survives_a_capture(flags, [&] { queue.free(scratch); }));
    EXPECT_EQ(simulation::bytes_in_use(), flags == cudaStreamDefault ? 8u : 0u);
    EXPECT_TRUE(survives_a_capture(flags, [&] {
      EXPECT_NO_THROW(EXPECT_EQ(milestone.emplace(1).is_reached(), flags != cudaStreamDefault));
    }));
    milestone.value().wait();
    EXPECT_TRUE(milestone->is_reached());
    cuda::empty_cache();
    EXPECT_EQ(simulation::bytes_in_use(), 0u);
  }
}

TEST(GpuRuntime, AWaitThatFailsLosesNoMemory) {
  cuda::Memory(0, 8).share();
  survives_a_capture(cudaStreamNonBlocking,
                     [] { EXPECT_THROW(cuda::empty_cache(), BackendError); });
  cuda::empty_cache();
  EXPECT_EQ(simulation::bytes_in_use(), 0u);
}

TEST(GpuRuntime, TheScratchOfGraphsIsGivenBackToo) {
  cuda::empty_cache();
  cuda::Graph(1, [](cudaStream_t on) {
    cuda::Scratch<char>(cuda::Queue(1, on), 1 << 20);
  }).launch();
  EXPECT_EQ(simulation::graph_bytes(1), 1u << 20);
  cuda::empty_cache();
  EXPECT_EQ(simulation::graph_bytes(1), 0u);
}

TEST(GpuRuntime, ThePoolIsTrimmedAfterTheQueuedFrees) {
  cuda::Memory(1, 8).share();
  simulation::take_log();
  cuda::empty_cache();
  const Log log = simulation::take_log();
  EXPECT_EQ(Log(log.end() - 3, log.end()),
            Log({{"synchronize", 1, 0}, {"synchronize", 1, 1}, {"trim", 1, 0}}));
}

TEST(GpuRuntime, TransfersAndTheOrderOfStreams) {
  const cuda::Memory first(0, 3), second(1, 3);
  char text[3] = {};
  simulation::take_log();
  cuda::upload("ok", 0, first.data(), 3);
  cuda::move(0, first.data(), 1, second.data(), 3);
  cuda::order(1, stream(5), stream(6));
  cuda::download(1, second.data(), text, 3);
  EXPECT_STREQ(text, "ok");
  EXPECT_EQ(simulation::take_log(), Log({{"launch", 1, 1}, {"wait", 6, 5}, {"synchronize", 1, 1}}));
}

TEST(GpuRuntime, Failures) {
  EXPECT_THROW(cuda::Memory(0, size_t{1} << 50), std::bad_alloc);
  EXPECT_THROW(cuda::Memory(2, 8), BackendError);
}

TEST(GpuRuntime, OffsetsHave64Bits) {
  const Shape shape = {3, int64_t{1} << 33}, strides = {-(int64_t{1} << 40), 4};
  const cuda::Strided<> array({nullptr, DType::float32, shape, strides});
  EXPECT_EQ(array.axes.offset(3 * shape[1] - 1), 2 * strides[0] + 4 * (shape[1] - 1));
}

}  // namespace
}  // namespace nonlin::test
