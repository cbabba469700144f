// Runs the margin softmax kernels on ragged shapes, every dtype and every option, and prints a digest of each result.
//
// It needs no Python, so it runs under the sanitizers and on an emulated processor. Every tensor is an allocation that
// ends at its last element. The inputs are the same everywhere, so any two builds must print nearly the same numbers.
#include <cstdio>
#include <utility>

#include "softmax/softmax.cpp"

using namespace fastloss;

namespace {

uint32_t rng_state = 1;
int64_t draw_int(int64_t limit) { return ((rng_state = rng_state * 1664525 + 1013904223) >> 8) % limit; }
float draw_uniform() { return (draw_int(2048) - 1023.5f) / 1024; }

template <class T>
T draw_choice(std::initializer_list<T> choices) {
  return choices.begin()[draw_int(choices.size())];
}

template <class T, class GetValue>
T* make_tensor(Arena& arena, int64_t count, GetValue get_value) {
  T* values = arena.allocate<T>(count);
  for (int64_t i = 0; i < count; ++i) values[i] = get_value(i);
  return values;
}

float* make_normalized_rows(Arena& arena, int64_t num_rows, int64_t embedding_size) {
  float* values = make_tensor<float>(arena, num_rows * embedding_size, [](int64_t) { return draw_uniform(); });
  for (float* row = values; row < values + num_rows * embedding_size; row += embedding_size) {
    double sum_of_squares = 0;
    for (int64_t d = 0; d < embedding_size; ++d) sum_of_squares += row[d] * row[d];
    for (int64_t d = 0; d < embedding_size; ++d) row[d] /= std::sqrt(sum_of_squares);
  }
  return values;
}

// Returns a matrix with a random dtype and layout, and values in [low, low + 2].
TensorView make_random_matrix(Arena& arena, int64_t num_rows, int64_t embedding_size, float low) {
  TensorView view{nullptr, draw_choice({kFloat32, kFloat32, kBFloat16, kFloat16}), {embedding_size, 1, 0}};
  const int64_t layout = draw_int(4);
  if (layout == 0) view.stride[0] = 1, view.stride[1] = num_rows;
  if (layout == 1) view.stride[0] = embedding_size + 3;
  const int64_t count = (num_rows - 1) * view.stride[0] + (embedding_size - 1) * view.stride[1] + 1;
  view.data = arena.allocate<char>(count * (view.dtype == kFloat32 ? 4 : 2));
  for (int64_t i = 0; i < count; ++i) write_elements(view, i, draw_uniform() + 1 + low);
  return view;
}

// Prints a result's precision, its L2 norm, and its projection onto a fixed vector.
void print_digest(const char* name, DType precision, const TensorView& view, int64_t num_rows, int64_t embedding_size) {
  double sum_of_squares = 0, projection = 0;
  for (int64_t i = 0; view.data && i < num_rows * embedding_size; ++i) {
    const double value =
        read_elements<float>(view, i / embedding_size * view.stride[0] + i % embedding_size * view.stride[1]);
    if (value == -kInfinity) continue;
    sum_of_squares += value * value;
    projection += value * (uint32_t(i * i * 2654435761u + i) >> 31 ? 1 : -1);
  }
  const char* precision_name = precision == kBFloat16                            ? "bf16"
                               : precision == kFloat32 && view.dtype == kFloat32 ? "full"
                                                                                 : "half";
  printf("%s %s %.9g %.9g\n", name, precision_name, std::sqrt(sum_of_squares), projection);
}

void run_top_k(Arena& arena, const ForwardArgs& args, int64_t k) {
  const int64_t count = args.batch_size * k;
  const TopKResult top_k{k, arena.allocate<float>(count), arena.allocate<int64_t>(count)};
  fastloss_find_top_classes(&args, &top_k);
  print_digest("nearest", args.precision, make_contiguous_view(top_k.cosines, k), args.batch_size, k);
}

// The prefilter needs 64 rows or more, one center for each class, and more than 512 k classes.
void run_prefilter_case(int64_t batch_size, int64_t embedding_size, int64_t num_classes, int64_t k) {
  Arena arena;
  ForwardArgs args{batch_size, embedding_size, num_classes, 1, 0, kFloat32, 2, INT64_MAX};
  args.x_normalized = make_normalized_rows(arena, batch_size, embedding_size);
  args.labels = make_tensor<int64_t>(arena, batch_size, [&](int64_t) { return draw_int(num_classes + 1) - 1; });
  args.weight = make_random_matrix(arena, num_classes, embedding_size, -1);
  run_top_k(arena, args, k);
}

void run_case(int64_t batch_size, int64_t embedding_size, int64_t num_classes, DType precision) {
  Arena arena;
  auto make_floats = [&](int64_t count) {
    return make_tensor<float>(arena, count, [](int64_t) { return draw_uniform(); });
  };
  auto make_optional_floats = [&](int64_t count) { return draw_int(3) ? make_floats(count) : nullptr; };
  const bool allows_thresholds = precision != kFloat16;  // otherwise rounding could move a cosine across a threshold
  const int64_t num_sub_centers = allows_thresholds ? draw_choice({1, 1, 3}) : 1,
                num_rows = num_classes * num_sub_centers, sample_stride = draw_choice({1, 1, 2});

  ForwardArgs args{
      batch_size, embedding_size, ceil_div(num_classes, sample_stride), num_sub_centers, draw_choice({0, 5}), precision,
      2,          INT64_MAX};
  args.scale = allows_thresholds ? draw_choice({4, 64}) : 4;
  args.interclass_threshold = allows_thresholds ? draw_choice({0.3f, kInfinity}) : kInfinity;
  args.x_normalized = make_normalized_rows(arena, batch_size, embedding_size);
  args.transform = allows_thresholds ? draw_choice({kIdentity, kMvSoftmax, kCurricularFace, kCircle, kSphereFace2})
                                     : kIdentity;
  const bool is_sphereface2 = args.transform == kSphereFace2;
  const float parameters[] = {is_sphereface2 ? 4 : args.transform == kCircle ? 0.25f : 1.1f, -2, draw_choice({3.f, 2.5f})};
  args.transform_parameters = args.transform == kIdentity ? nullptr : parameters;
  if (args.transform == kMvSoftmax || args.transform == kCurricularFace) args.mining_threshold = make_floats(batch_size);
  args.labels = make_tensor<int64_t>(arena, batch_size, [&](int64_t) { return draw_int(num_classes + 6) - 1; });
  if (sample_stride > 1)
    args.sampled_classes =
        make_tensor<int64_t>(arena, args.num_sampled_classes, [&](int64_t i) { return i * sample_stride; });
  args.weight = make_random_matrix(arena, num_rows, embedding_size, -1);

  const int64_t bytes =
      args.num_sampled_classes * num_sub_centers * batch_size * (precision == kFloat32 ? 4 : 2) * draw_int(3) / 2;
  ForwardResult result{{make_floats(batch_size), make_optional_floats(batch_size)},
                       {make_optional_floats(batch_size * embedding_size)},
                       make_floats(batch_size),
                       make_optional_floats(embedding_size)};
  if (is_sphereface2) {
    result.sums[kLogitSum] = std::exchange(result.sums[kLse], nullptr);
    result.grad_x[kLse] = nullptr;
    result.bias_grad = make_floats(batch_size);
  }
  if (result.sums[kLogitSum]) result.grad_x[kLogitSum] = make_optional_floats(batch_size * embedding_size);
  result.nearest_center = arena.allocate<int64_t>(batch_size);
  result.cache = {arena.allocate<char>(bytes), bytes};
  result.checksums = {make_optional_floats(args.num_sampled_classes * num_sub_centers), make_floats(embedding_size),
                      1e-5};
  fastloss_compute_forward(&args, &result);
  print_digest("checksums", kFloat32, make_contiguous_view(result.checksums.values, 1),
               args.num_sampled_classes * num_sub_centers, 1);
  print_digest("cosine", precision, make_contiguous_view(result.nearest_cosine, 1), batch_size, 1);
  print_digest("sum", precision, make_contiguous_view(result.bias_grad, 1), batch_size, 1);
  print_digest("center_sum", precision, make_contiguous_view(result.center_sum, 1), embedding_size, 1);
  for (int kind = 0; kind < kNumSumKinds; ++kind) {
    print_digest("sum", precision, make_contiguous_view(result.sums[kind], 1), batch_size, 1);
    print_digest("grad_x", precision, make_contiguous_view(result.grad_x[kind], embedding_size), batch_size,
                 embedding_size);
  }

  run_top_k(arena, args, 1 + draw_int(args.num_sampled_classes));

  const int64_t* center_indices = make_tensor<int64_t>(arena, 3 * batch_size, [&](int64_t i) {
    return i / batch_size == 1 ? result.nearest_center[i - batch_size] : draw_int(num_rows + 1) - 1;
  });
  const GradientRecord record{result.sums[is_sphereface2 ? kLogitSum : kLse],
                              {is_sphereface2 ? nullptr : make_optional_floats(batch_size),
                               make_optional_floats(batch_size)},
                              make_floats(3 * batch_size),
                              make_optional_floats(embedding_size),
                              center_indices,
                              3,
                              result.cache,
                              result.checksums};
  double sum_of_squares = 0;
  const GradientDestination norm_destination{0, args.num_sampled_classes, -1, &sum_of_squares};
  fastloss_compute_weight_gradient(&args, &record, &norm_destination);
  const float norm = std::sqrt(sum_of_squares);
  print_digest("norm", precision, make_contiguous_view(&norm, 1), 1, 1);
  const int64_t start = draw_int(args.num_sampled_classes),
                packed_rows = (args.num_sampled_classes - start) * num_sub_centers;
  const GradientDestination dense_destination{start, args.num_sampled_classes, start, nullptr,
                                              make_random_matrix(arena, packed_rows, embedding_size, 0)};
  fastloss_compute_weight_gradient(&args, &record, &dense_destination);
  print_digest("gradient", precision, dense_destination.out, packed_rows, embedding_size);

  OptimizerStep optimizer_step{0.5,  0.1,        0.01,        0.9,         0.99,
                               1e-3, {0.5, 0.5}, draw_int(2), draw_int(2), INT64_MAX - draw_int(9)};
  optimizer_step.weight = args.weight;
  const int64_t num_moments = draw_int(3);
  if (num_moments > 0) optimizer_step.exp_avg = make_random_matrix(arena, num_rows, embedding_size, -1);
  if (num_moments > 1) optimizer_step.exp_avg_sq = make_random_matrix(arena, num_rows, embedding_size, 1);
  if (num_moments == 0 && draw_int(2)) optimizer_step.mean_square = arena.allocate_filled<float>(num_rows, 0.01f);
  const GradientDestination update_destination{0, args.num_sampled_classes, -1, nullptr, {}, optimizer_step};
  fastloss_compute_weight_gradient(&args, &record, &update_destination);
  const bool* mask =
      draw_int(2) ? make_tensor<bool>(arena, num_rows - 1, [](int64_t) { return draw_int(2); }) : nullptr;
  const RowUpdateArgs row_update{
      1, num_rows, embedding_size,
      2, mask,     draw_int(2) ? make_random_matrix(arena, num_rows - 1, embedding_size, -1) : TensorView{}};
  fastloss_apply_update(&optimizer_step, &row_update);
  print_digest("weight", precision == kFloat32 ? kFloat16 : precision, optimizer_step.weight, num_rows,
               embedding_size);  // the state may be half
}

}  // namespace

int main() {
  const int64_t shapes[][3] = {{1, 5, 2},     {2, 7, 3},    {7, 16, 49},    {16, 33, 97}, {17, 64, 13},
                               {67, 19, 300}, {261, 9, 50}, {35, 100, 401}, {3, 41, 130}};
  for (const auto& shape : shapes) {
    for (DType precision : {kFloat32, kFloat32, kBFloat16, kFloat16}) run_case(shape[0], shape[1], shape[2], precision);
  }
  run_prefilter_case(67, 136, 900, 1);  // two segments of dimensions
  run_prefilter_case(64, 19, 1400, 2);
}
