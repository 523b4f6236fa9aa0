// Times AOTInductor's BERT as c_library.c times ours. The arguments are the time at which the process was started,
// and then each case's batch and length.
#include <ATen/Functions.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/cuda.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

constexpr int ROUNDS = 9, CALLS = 8;

static double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

int main(int count, char** arguments) {
  torch::inductor::AOTIModelPackageLoader loader("model.pt2");
  for (int k = 2; k + 1 < count; k += 2) {
    const at::Tensor ones = at::ones({atoi(arguments[k]), atoi(arguments[k + 1])}, at::kLong);
    const std::vector<at::Tensor> inputs = {ones.to(at::kCUDA), ones.to(at::kCUDA)};
    loader.run(inputs)[0].cpu();
    if (k == 2) printf("AOTInductor: first result at %.2f s\n", now() - atof(arguments[1]));
    double host[ROUNDS], whole[ROUNDS];
    for (int round = 0; round < ROUNDS; ++round) {
      const double start = now();
      for (int call = 0; call < CALLS; ++call) loader.run(inputs);
      host[round] = (now() - start) / CALLS;
      torch::cuda::synchronize();
      whole[round] = (now() - start) / CALLS;
    }
    std::sort(host, host + ROUNDS), std::sort(whole, whole + ROUNDS);
    printf("AOTInductor, case %d: %.1f us, of which %.1f on the host\n", k / 2 - 1, 1e6 * whole[ROUNDS / 2],
           1e6 * host[ROUNDS / 2]);
  }
}
