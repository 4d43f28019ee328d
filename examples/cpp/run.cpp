// Runs any export once, such as that of graphs/models/resnet50.yaml. It reads the weights and the inputs from
// .safetensors files, and writes the outputs to standard output as another. docs/export.md says how to build it.

#include <iostream>

#include "model.h"

static const auto& type_entry(cudnn_compile_type type) {
  const auto is_it = [&](const auto& entry) { return entry.second.type == type; };
  return *std::find_if(safetensors::TYPES.begin(), safetensors::TYPES.end(), is_it);
}

// Calls `visit` with each element's offset under the tensor's strides, in bytes and in row-major order.
template <class Visit>
static void for_each_element(const cudnn_compile_tensor& tensor, Visit visit, int axis = 0, int64_t offset = 0) {
  if (axis == tensor.rank) return visit(offset);
  const int64_t step = tensor.stride[axis] * type_entry(tensor.type).second.bytes;
  for (int64_t i = 0; i < tensor.dim[axis]; ++i) for_each_element(tensor, visit, axis + 1, offset + i * step);
}

static std::string shape_of(const cudnn_compile_tensor& tensor) {
  std::string text;
  for (int axis = 0; axis < tensor.rank; ++axis) text += (axis ? "," : "") + std::to_string(tensor.dim[axis]);
  return "[" + text + "]";
}

// NAME=VALUE is a parameter that has a range, or a host scalar.
static void apply_setting(Model& model, const std::string& setting) {
  const size_t equals = setting.rfind('=');
  const std::string name = setting.substr(0, equals), value = setting.substr(equals + 1);
  if (int64_t* param = model.param(name)) {
    *param = std::stoll(value);
    return;
  }
  for (int i = 0; i < model_plan_info.num_scalars; ++i) {
    const cudnn_compile_scalar& scalar = model_plan_info.scalars[i];
    if (scalar.name != name) continue;
    if (type_entry(scalar.type).first.find('F') != std::string::npos) model.scalars[i].real = std::stod(value);
    else model.scalars[i].integer = std::stoll(value);
    return;
  }
  throw std::runtime_error("the plan has no range and no host scalar called " + name);
}

static void write_input(Model& model, int index, const safetensors::Checkpoint& inputs) {
  const cudnn_compile_tensor tensor = model.tensor(index);
  const auto& [type_name, type] = type_entry(tensor.type);
  const cudnn_compile_array* array = inputs.find(tensor.name);
  if (!array || array->type != tensor.type ||
      !std::equal(array->dim, array->dim + array->rank, tensor.dim, tensor.dim + tensor.rank))
    throw std::runtime_error(std::string("the inputs need ") + tensor.name + ": " + type_name + " " + shape_of(tensor));
  std::vector<char> memory(tensor.bytes);
  const char* next = static_cast<const char*>(array->data);
  for_each_element(tensor, [&, bytes = type.bytes](int64_t offset) {
    std::memcpy(&memory[offset], next, bytes);
    next += bytes;
  });
  model.write(index, memory);
}

static std::string quoted(std::string_view name) {
  std::string text;
  for (const char each : name) text += each == '"' || each == '\\' ? std::string{'\\', each} : std::string{each};
  return '"' + text + '"';
}

static void print_outputs(Model& model) {
  std::string header, data;
  for (int index = 0; index < model_plan_info.num_tensors; ++index) {
    const cudnn_compile_tensor tensor = model.tensor(index);
    if (!tensor.is_output) continue;
    const auto& [type_name, type] = type_entry(tensor.type);
    const std::vector<char> memory = model.read<char>(index);
    const size_t start = data.size();
    for_each_element(tensor, [&, bytes = type.bytes](int64_t offset) { data.append(&memory[offset], bytes); });
    const std::string offsets = "[" + std::to_string(start) + "," + std::to_string(data.size()) + "]";
    header += (header.empty() ? "{" : ",") + quoted(tensor.name) + R"(:{"dtype":")" + type_name + R"(","shape":)" +
              shape_of(tensor) + R"(,"data_offsets":)" + offsets + "}";
  }
  header += "}";
  const uint64_t header_bytes = header.size();
  std::cout.write(reinterpret_cast<const char*>(&header_bytes), 8) << header << data << std::flush;
  if (!std::cout) throw std::runtime_error("the outputs could not be written");
}

static void run(const std::vector<std::string>& arguments) {
  Model model{safetensors::Checkpoint(arguments[0])};
  const safetensors::Checkpoint inputs(arguments[1]);
  if (arguments.size() != 2 + model.params.size() + model.scalars.size())
    throw std::runtime_error("give NAME=VALUE for each of the plan's ranges and host scalars");
  for (size_t i = 2; i < arguments.size(); ++i) apply_setting(model, arguments[i]);
  for (int index = 0; index < model_plan_info.num_tensors; ++index)
    if (!model.tensor(index).is_output) write_input(model, index, inputs);
  model.run();
  print_outputs(model);
}

int main(int argc, char** argv) {
  return run_main(argc, argv, 2, "run CHECKPOINT INPUTS [NAME=VALUE]... > OUTPUTS.safetensors", run);
}
