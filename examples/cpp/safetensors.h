// Maps .safetensors files into memory, as the arrays that an export's set_weights takes. Include the export first.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cctype>
#include <cerrno>
#include <cstring>
#include <deque>
#include <filesystem>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace safetensors {

struct Type {
  cudnn_compile_type type;
  int64_t bytes;
};

inline const std::map<std::string, Type> TYPES = {
    {"F64", {CUDNN_COMPILE_DOUBLE, 8}},       {"F32", {CUDNN_COMPILE_FLOAT, 4}},
    {"F16", {CUDNN_COMPILE_HALF, 2}},         {"BF16", {CUDNN_COMPILE_BFLOAT16, 2}},
    {"F8_E4M3", {CUDNN_COMPILE_FP8_E4M3, 1}}, {"F8_E5M2", {CUDNN_COMPILE_FP8_E5M2, 1}},
    {"I8", {CUDNN_COMPILE_INT8, 1}},          {"U8", {CUDNN_COMPILE_UINT8, 1}},
    {"I32", {CUDNN_COMPILE_INT32, 4}},        {"I64", {CUDNN_COMPILE_INT64, 8}},
    {"BOOL", {CUDNN_COMPILE_BOOLEAN, 1}},
};

// Reads the little of JSON that a header has: objects, strings, and lists of whole numbers.
class HeaderReader {
 public:
  explicit HeaderReader(std::string_view text) : rest_(text) {}

  // Calls `member` with each key. It must read that key's value.
  template <class Member>
  void object(Member member) {
    sequence('{', '}', [&] {
      const std::string key = string();
      expect(':');
      member(key);
    });
  }

  std::string string() {
    std::string text;
    expect('"');
    for (char each = take(); each != '"'; each = take()) text += each == '\\' ? escaped() : std::string(1, each);
    return text;
  }

  std::vector<int64_t> numbers() {
    std::vector<int64_t> found;
    sequence('[', ']', [&] {
      skip_spaces();
      const size_t digits = rest_.find_first_not_of("0123456789");
      if (digits == 0 || digits > 18) fail();
      found.push_back(std::stoll(std::string(rest_.substr(0, digits))));
      rest_.remove_prefix(digits);
    });
    return found;
  }

  bool accept(std::string_view word) {
    skip_spaces();
    if (rest_.substr(0, word.size()) != word) return false;
    rest_.remove_prefix(word.size());
    return true;
  }

  [[noreturn]] static void fail() { throw std::runtime_error("its header is malformed"); }

 private:
  template <class Item>
  void sequence(char opening, char closing, Item item) {
    expect(opening);
    if (accept({&closing, 1})) return;
    do item();
    while (accept(","));
    expect(closing);
  }

  // Writers escape only what JSON obliges them to. A name with other escapes stays as it is written.
  std::string escaped() {
    const char each = take();
    return std::strchr("\"\\/", each) ? std::string{each} : std::string{'\\', each};
  }

  char take() {
    if (rest_.empty()) fail();
    const char first = rest_.front();
    rest_.remove_prefix(1);
    return first;
  }

  void skip_spaces() {
    while (!rest_.empty() && std::isspace(static_cast<unsigned char>(rest_.front()))) rest_.remove_prefix(1);
  }

  void expect(char wanted) {
    if (!accept({&wanted, 1})) fail();
  }

  std::string_view rest_;
};

// The tensors of one file, or of a folder's .safetensors files. Those of types that no plan takes are left out.
class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& path) {
    if (!std::filesystem::is_directory(path)) {
      add_file(path);
      return;
    }
    for (const auto& entry : std::filesystem::directory_iterator(path))
      if (entry.path().extension() == ".safetensors") add_file(entry.path());
  }
  Checkpoint(const Checkpoint&) = delete;  // its arrays point into it

  const std::vector<cudnn_compile_array>& arrays() const { return arrays_; }

  const cudnn_compile_array* find(std::string_view name) const {
    for (const auto& array : arrays_)
      if (array.name == name) return &array;
    return nullptr;
  }

 private:
  void add_file(const std::filesystem::path& path) {
    try {
      const std::string_view content = map_file(path);
      uint64_t header_bytes;
      std::memcpy(&header_bytes, content.data(), 8);
      if (header_bytes > content.size() - 8) throw std::runtime_error("it is truncated, or no .safetensors file");
      HeaderReader header(content.substr(8, header_bytes));
      header.object([&](const std::string& name) {
        if (name != "__metadata__") add_tensor(name, header, content.substr(8 + header_bytes));
        else if (!header.accept("null")) header.object([&](const std::string&) { header.string(); });
      });
    } catch (const std::exception& error) {
      throw std::runtime_error("cannot read " + path.string() + ": " + error.what());
    }
  }

  std::string_view map_file(const std::filesystem::path& path) {
    const size_t size = std::filesystem::file_size(path);
    if (size < 8) throw std::runtime_error("it is truncated");
    const int file = open(path.c_str(), O_RDONLY);
    if (file < 0) throw std::runtime_error(std::strerror(errno));
    void* start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
    close(file);
    if (start == MAP_FAILED) throw std::runtime_error("it cannot be mapped into memory");
    mappings_.emplace_back(start, [size](void* mapped) { munmap(mapped, size); });
    return {static_cast<const char*>(start), size};
  }

  void add_tensor(const std::string& name, HeaderReader& header, std::string_view data) {
    std::string type_name;
    std::vector<int64_t> dim, offsets;
    header.object([&](const std::string& key) {
      if (key == "dtype") type_name = header.string();
      else if (key == "shape") dim = header.numbers();
      else if (key == "data_offsets") offsets = header.numbers();
      else header.fail();
    });
    const auto type = TYPES.find(type_name);
    if (type == TYPES.end()) return;
    int64_t bytes = type->second.bytes;
    for (const int64_t size : dim)
      if (__builtin_mul_overflow(bytes, size, &bytes)) header.fail();
    if (offsets.size() != 2 || offsets[1] - offsets[0] != bytes) header.fail();
    if (static_cast<size_t>(offsets[1]) > data.size()) throw std::runtime_error("it is truncated");
    arrays_.push_back({names_.emplace_back(name).c_str(), data.data() + offsets[0], 0, type->second.type,
                       static_cast<int>(dim.size()), dims_.emplace_back(dim).data(), nullptr});
  }

  std::vector<std::shared_ptr<void>> mappings_;
  std::deque<std::string> names_;  // a deque never moves what it holds
  std::deque<std::vector<int64_t>> dims_;
  std::vector<cudnn_compile_array> arrays_;
};

}  // namespace safetensors
