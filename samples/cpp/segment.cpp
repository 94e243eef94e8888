// segment MODEL-standalone.onnx IMAGE: prints a line of JSON for each instance.
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#define STB_IMAGE_IMPLEMENTATION
#include <stb_image.h>

constexpr int kChannelCount = 3;
constexpr float kMaskThreshold = 0.5f;

struct Box {
  float x1, y1, x2, y2;
};

// Samples a mask of size x size bilinearly, at the fractions u and v of its width and height.
static float sample_mask(const float* mask, int size, float u, float v) {
  const float x = std::clamp(u * size - 0.5f, 0.f, size - 1.f);
  const float y = std::clamp(v * size - 0.5f, 0.f, size - 1.f);
  const int left = std::min(int(x), size - 2);
  const int top = std::min(int(y), size - 2);
  const auto interpolate_row = [&](int row) {
    const float* pair = mask + row * size + left;
    return pair[0] + (x - left) * (pair[1] - pair[0]);
  };
  const float upper = interpolate_row(top);
  const float lower = interpolate_row(top + 1);
  return upper + (y - top) * (lower - upper);
}

// Counts the pixels whose centres are inside the box, where the mask exceeds the threshold.
static long count_mask_pixels(const float* mask, int size, const Box& box) {
  long count = 0;
  for (int y = int(std::ceil(box.y1 - 0.5f)); y + 0.5f < box.y2; y++) {
    for (int x = int(std::ceil(box.x1 - 0.5f)); x + 0.5f < box.x2; x++) {
      const float u = (x + 0.5f - box.x1) / (box.x2 - box.x1);
      const float v = (y + 0.5f - box.y1) / (box.y2 - box.y1);
      if (sample_mask(mask, size, u, v) > kMaskThreshold) count++;
    }
  }
  return count;
}

int main(int argc, char** argv) try {
  if (argc != 3) throw std::runtime_error("Usage: segment MODEL-standalone.onnx IMAGE");
  int width, height;
  std::unique_ptr<stbi_uc, void (*)(void*)> rgb(
      stbi_load(argv[2], &width, &height, nullptr, kChannelCount), stbi_image_free);
  if (!rgb) throw std::runtime_error(std::string("Cannot read the image: ") + stbi_failure_reason());

  Ort::Env env;
  env.DisableTelemetryEvents();
  Ort::Session session(env, std::filesystem::path(argv[1]).c_str(), Ort::SessionOptions());
  if (session.GetInputNames() != std::vector<std::string>{"image"})
    throw std::runtime_error("This is not a standalone file. Run: segexport model.pt --standalone");

  const int64_t shape[] = {height, width, kChannelCount};
  const size_t byte_count = size_t(kChannelCount) * width * height;
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  const auto image = Ort::Value::CreateTensor(memory, rgb.get(), byte_count, shape, std::size(shape));
  const char* input_name = "image";
  const char* output_names[] = {"boxes", "scores", "classes", "masks"};
  const auto outputs =
      session.Run(Ort::RunOptions(), &input_name, &image, 1, output_names, std::size(output_names));

  const float* boxes = outputs[0].GetTensorData<float>();
  const float* scores = outputs[1].GetTensorData<float>();
  const int32_t* class_ids = outputs[2].GetTensorData<int32_t>();
  const float* masks = outputs[3].GetTensorData<float>();
  const auto masks_shape = outputs[3].GetTensorTypeAndShapeInfo().GetShape();
  const int mask_size = int(masks_shape[1]);
  for (int64_t index = 0; index < masks_shape[0]; index++) {
    const float* xyxy = boxes + 4 * index;
    const Box box{xyxy[0], xyxy[1], xyxy[2], xyxy[3]};
    const long area = count_mask_pixels(masks + index * mask_size * mask_size, mask_size, box);
    std::printf(R"({"class_id": %d, "score": %.3f, "box": [%.1f, %.1f, %.1f, %.1f], "area": %ld})" "\n",
                class_ids[index], scores[index], box.x1, box.y1, box.x2, box.y2, area);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
