#include "cpu/kernels/table.h"

#include "ops/rows/list.h"

// No elementwise tile depends on the width, and these loops take longest to compile.
#ifdef NL_TARGET_PORTABLE512
#define NL_ELEMENTWISE_ISA portable
#else
#define NL_ELEMENTWISE_ISA NL_ISA
#endif

namespace nonlin::NL_ELEMENTWISE_ISA {
extern const cpu::ElementwiseKernels elementwise_kernels;
}

namespace nonlin::NL_ISA {

extern const cpu::Conversions conversions;
extern const cpu::LrnKernels<float> lrn_float32;
extern const cpu::LrnKernels<double> lrn_float64;
extern const cpu::BilinearKernels<float> bilinear_float32;
extern const cpu::BilinearKernels<double> bilinear_float64;
extern const cpu::ProductKernels<float> products_float32;
extern const cpu::ProductKernels<double> products_float64;
extern const cpu::TransposeKernels<float> transpose_float32;
extern const cpu::TransposeKernels<double> transpose_float64;
extern const cpu::PanelKernels<float> panels_float32;
extern const cpu::PanelKernels<double> panels_float64;
extern const cpu::AttentionKernels<float> attention_float32;
extern const cpu::AttentionKernels<double> attention_float64;

#define NL_DECLARE(name, Op) extern const cpu::RowKernels k##Op##Kernels;
NL_FOR_EACH_ROW_OP(NL_DECLARE)
#define NL_ADDRESS(name, Op) &k##Op##Kernels,
constexpr const cpu::RowKernels* kRows[] = {NL_FOR_EACH_ROW_OP(NL_ADDRESS)};

extern constinit const cpu::Kernels kernels = {
    .elementwise = NL_ELEMENTWISE_ISA::elementwise_kernels,
    .conversions = conversions,
    .rows = kRows,
    .lrn = {lrn_float32, lrn_float64},
    .bilinear = {bilinear_float32, bilinear_float64},
    .products = {products_float32, products_float64},
    .transpose = {transpose_float32, transpose_float64},
    .panels = {panels_float32, panels_float64},
    .attention = {attention_float32, attention_float64},
};

}  // namespace nonlin::NL_ISA
