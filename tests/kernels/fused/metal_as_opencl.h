// Metal's words, as C++ for OpenCL, which has the same address spaces. Only declarations: nothing is run.
// A kernel that calls another function of Metal's library needs its declaration added here.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define device __global
#define threadgroup __local
#define thread __private
// These are keywords only in OpenCL.
#define global global_name
#define local local_name
#define generic generic_name
#define pipe pipe_name
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")

typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef half float16_t;
typedef _Float16 bfloat, bfloat16_t;  // a stand-in, which converts more freely than Metal's
struct uint3 { uint x, y, z; };

namespace metal {
template <typename V> struct vec2 { V x, y; vec2() = default; vec2(V all); vec2(V x, V y); };
template <typename V> struct vec4 { V x, y, z, w; vec4() = default; vec4(V all); vec4(V x, V y, V z, V w); };
typedef vec2<float> float2;
typedef vec2<half> half2;
typedef vec2<uint> uint2;
typedef vec4<float> float4;
typedef vec4<half> half4;
typedef vec4<uint> uint4;
template <typename To, typename From> To as_type(From);

#define UNARY(name) template <typename V> V name(V);
#define MATH                                                                                            \
  UNARY(abs) UNARY(fabs) UNARY(exp) UNARY(exp2) UNARY(log) UNARY(log2) UNARY(sqrt) UNARY(rsqrt)         \
  UNARY(sin) UNARY(cos) UNARY(tanh) UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(round)                   \
  template <typename V> V min(V, V); template <typename V> V max(V, V); template <typename V> V pow(V, V); \
  template <typename V> V fmin(V, V); template <typename V> V fmax(V, V); template <typename V> V fma(V, V, V);
MATH
namespace precise { MATH }
namespace fast { MATH }
UNARY(ctz) UNARY(clz) UNARY(popcount) UNARY(simd_sum) UNARY(simd_max) UNARY(simd_min) UNARY(simd_or)
UNARY(simd_prefix_inclusive_sum) UNARY(simd_prefix_exclusive_sum)
#undef MATH
#undef UNARY
template <typename V> V mulhi(V, V);
template <typename V> bool isnan(V);
template <typename V> bool isinf(V);
template <typename V> bool isfinite(V);
template <typename V> V simd_broadcast(V, ushort);
template <typename V> V simd_shuffle(V, ushort);
template <typename V> V simd_shuffle_xor(V, ushort);
template <typename V> V simd_shuffle_up(V, ushort);
template <typename V> V simd_shuffle_down(V, ushort);
bool simd_any(bool);
bool simd_all(bool);

enum class mem_flags { mem_none, mem_device, mem_threadgroup };
mem_flags operator|(mem_flags, mem_flags);
void threadgroup_barrier(mem_flags);
void simdgroup_barrier(mem_flags);

template <typename V, int ROWS, int COLUMNS> struct simdgroup_matrix {
  simdgroup_matrix() = default;
  simdgroup_matrix(V diagonal);
  thread V* thread_elements();
};
typedef simdgroup_matrix<float, 8, 8> simdgroup_float8x8;
typedef simdgroup_matrix<half, 8, 8> simdgroup_half8x8;
template <typename D, typename A, typename B> void simdgroup_multiply_accumulate(thread D& d, A a, B b, D c);
}  // namespace metal

using namespace metal;  // as the header that MLX puts first does
// Metal has neither of these.
#pragma GCC poison double goto
