// CUTLASS's convolution kernels for the architecture SM, and for each a host function that works out its launch.
// test_cutlass.py runs them in the simulator. Nothing here calls the CUDA driver.

#include <algorithm>
#include <cstring>

#include "cutlass/cuda_host_adapter.hpp"

// What CUTLASS's host code asks of a tensor map. The arrays that belong to the other mode are null.
struct MapRequest {
  void *slot, *address;
  const uint64_t *extents, *strides;
  const uint32_t *element_strides, *box;
  const int *lower, *upper;
  uint32_t rank, type, channels, pixels, interleave, swizzle, fill;
};

struct Request {
  void *a, *b, *result;
  int image[5], filters[5], before[3], after[3], stride[3], dilation[3];  // outermost first, channels last
  void (*describe_map)(const MapRequest *);
};

struct Launch {
  uint32_t grid[3], cluster[3], threads, shared_bytes;
  unsigned char parameters[4096];
};

static struct {
  void (*describe)(const MapRequest *);

  CUresult operator()(void *slot, uint32_t type, uint32_t rank, void *address, const uint64_t *extents,
                      const uint64_t *strides, const uint32_t *box, const uint32_t *steps, uint32_t interleave,
                      uint32_t swizzle, uint32_t, uint32_t fill) {
    return pass({slot, address, extents, strides, steps, box, {}, {}, rank, type, 0, 0, interleave, swizzle, fill});
  }

  CUresult operator()(void *slot, uint32_t type, uint32_t rank, void *address, const uint64_t *extents,
                      const uint64_t *strides, const int *lower, const int *upper, uint32_t channels, uint32_t pixels,
                      const uint32_t *steps, uint32_t interleave, uint32_t swizzle, uint32_t, uint32_t fill) {
    return pass({slot, address, extents, strides, steps, {}, lower, upper, rank, type, channels, pixels, interleave,
                 swizzle, fill});
  }

  CUresult pass(const MapRequest &map) {
    describe(&map);
    return CUDA_SUCCESS;
  }
} map_requests;

// CuTe asks for every tensor map through this macro.
#undef CUTLASS_CUDA_DRIVER_WRAPPER_CALL
#define CUTLASS_CUDA_DRIVER_WRAPPER_CALL(function) map_requests

// The builders do not include these two themselves.
#include "cute/tensor.hpp"
#include "cutlass/kernel_hardware_info.h"

#include "cutlass/conv/collective/collective_builder.hpp"
#include "cutlass/conv/kernel/conv_universal.hpp"
#include "cutlass/epilogue/collective/collective_builder.hpp"

using namespace cute;
using namespace cutlass::layout;
using cutlass::conv::Operator;

#if SM == 90
using Architecture = cutlass::arch::Sm90;
using MainloopSchedule = cutlass::conv::collective::KernelScheduleAuto;
using EpilogueSchedule = cutlass::epilogue::TmaWarpSpecialized;
#else
using Architecture = cutlass::arch::Sm100;
using MainloopSchedule = cutlass::conv::KernelImplicitTmaWarpSpecialized1SmSm100;
using EpilogueSchedule = cutlass::epilogue::TmaWarpSpecialized1Sm;
#endif

template <Operator Pass, class Element, class Inputs, class Output, class Tile, class Cluster>
struct Convolution {
  static constexpr int vector = 16 / sizeof(Element);
  using Mainloop = typename cutlass::conv::collective::CollectiveBuilder<
      Architecture, cutlass::arch::OpClassTensorOp, Pass, Element, Inputs, vector, Element, Inputs, vector, float, Tile,
      Cluster, cutlass::conv::collective::StageCount<3>, MainloopSchedule>::CollectiveOp;
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      Architecture, cutlass::arch::OpClassTensorOp, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto,
      float, float, void, Output, vector, Element, Output, vector, EpilogueSchedule>::CollectiveOp;
  using Problem = typename Mainloop::ProblemShape;
  using Kernel = cutlass::conv::kernel::ConvUniversal<Problem, Mainloop, Epilogue>;

  template <int Count>
  static array<int, Count> first(const int *values) {
    array<int, Count> taken;
    std::copy_n(values, Count, taken.begin());
    return taken;
  }

  static bool plan(const Request &request, Launch &launch) {
    constexpr int axes = Problem::RankS;
    Problem problem(cutlass::conv::Mode::kCrossCorrelation, first<axes + 2>(request.image),
                    first<axes + 2>(request.filters), first<axes>(request.before), first<axes>(request.after),
                    first<axes>(request.stride), first<axes>(request.dilation), 1);
    typename Kernel::Arguments arguments{problem, {(Element *)request.a, (Element *)request.b}, {}};
    arguments.epilogue.ptr_D = (Element *)request.result;
    auto &strides = arguments.epilogue.dD;
    if constexpr (Pass == Operator::kWgrad) {
      strides = cutlass::make_cute_packed_stride(strides, problem.shape_C, problem.stride_C, Pass);
    } else {
      get<0>(strides) = make_stride(problem.stride_C[2], problem.stride_C[1], problem.stride_C[0]);
    }
    if (!Kernel::can_implement(arguments)) return false;

    map_requests.describe = request.describe_map;
    auto parameters = Kernel::to_underlying_arguments(arguments, nullptr);
    dim3 grid = Kernel::get_grid_shape(parameters);
    launch = {{grid.x, grid.y, grid.z},
              {size<0>(Cluster{}), size<1>(Cluster{}), 1},
              Kernel::MaxThreadsPerBlock,
              Kernel::SharedStorageSize,
              {}};
    static_assert(sizeof parameters <= sizeof launch.parameters);
    std::memcpy(launch.parameters, &parameters, sizeof parameters);
    return true;
  }
};

#define EXPORT(name, ...)                                                                            \
  using name##_types = Convolution<__VA_ARGS__>;                                                     \
  extern "C" __global__ void name(const __grid_constant__ name##_types::Kernel::Params parameters) { \
    extern __shared__ char shared[];                                                                 \
    name##_types::Kernel{}(parameters, shared);                                                      \
  }                                                                                                  \
  extern "C" int plan_##name(const Request &request, Launch &launch) { return name##_types::plan(request, launch); }

// Each cluster shares the operand that im2col loads: A along N, or in wgrad B along M.
#if SM == 90
EXPORT(fprop, Operator::kFprop, half_t, TensorNHWC, TensorNHWC, Shape<_64, _64, Shape<_64>>, Shape<_2, _2, _1>)
EXPORT(dgrad, Operator::kDgrad, half_t, TensorNHWC, TensorNHWC, Shape<_64, _64, Shape<_64>>, Shape<_1, _2, _1>)
EXPORT(wgrad, Operator::kWgrad, half_t, TensorNDHWC, TensorKCSRT, Shape<_64, Shape<_64>, Shape<_64>>, Shape<_2, _1, _1>)
#else
// Both operands of a wgrad are MN-major, which in TF32 takes the swizzle with 32-byte atoms.
EXPORT(wgrad, Operator::kWgrad, float, TensorNDHWC, TensorKCSRT, Shape<_64, Shape<_64>, Shape<_32>>, Shape<_2, _1, _1>)
#endif
