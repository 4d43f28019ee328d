// Serves graphs/models/llama.yaml. Each line of standard input is a prompt, as token ids, and is answered by a line of
// the likeliest tokens after it. docs/export.md says how to build it.

#include <iostream>
#include <iterator>
#include <sstream>

#include "model.h"

class Decoder {
 public:
  explicit Decoder(const safetensors::Checkpoint& checkpoint) : model_(checkpoint) {
    if (int64_t* cache = model_.param("CACHE")) *cache = Model::largest(cache_).dim[2];
    if (model_.tensor(ids_).dim[0] != 1) throw std::runtime_error("this program takes a plan for B = 1");
  }

  // It stops early when the KV cache is full.
  std::vector<int32_t> generate(const std::vector<int32_t>& prompt, int64_t most_tokens) {
    const int64_t room = model_.tensor(cache_).dim[2], vocabulary = model_.tensor(logits_).dim[1];
    const auto is_known = [&](int32_t token) { return 0 <= token && token < vocabulary; };
    if (prompt.empty() || static_cast<int64_t>(prompt.size()) > room)
      throw std::invalid_argument("a prompt is 1 to " + std::to_string(room) + " tokens");
    if (!std::all_of(prompt.begin(), prompt.end(), is_known))
      throw std::invalid_argument("a prompt is ids from 0 to " + std::to_string(vocabulary - 1));

    held_ = 0;
    const size_t chunk = Model::largest(ids_).dim[1];
    for (size_t first = 0; first < prompt.size(); first += chunk)
      add({prompt.begin() + first, prompt.begin() + std::min(first + chunk, prompt.size())});
    std::vector<int32_t> tokens;
    while (static_cast<int64_t>(tokens.size()) < most_tokens) {
      tokens.push_back(model_.read<int32_t>(next_ids_)[0]);
      if (held_ == room) break;
      if (static_cast<int64_t>(tokens.size()) < most_tokens) add({tokens.back()});
    }
    return tokens;
  }

 private:
  // One call. A plan with a range for T takes just these tokens, and any other takes them padded.
  void add(std::vector<int32_t> tokens) {
    const int32_t count = static_cast<int32_t>(tokens.size());
    if (int64_t* length = model_.param("T")) *length = std::max<int64_t>(count, least_length_);
    tokens.resize(model_.tensor(ids_).dim[1]);
    model_.write(ids_, tokens);
    model_.write(start_, std::vector{held_});
    model_.write(count_, std::vector{count});
    model_.run();
    held_ += count;
  }

  const int ids_ = Model::index_of("ids"), start_ = Model::index_of("start"), count_ = Model::index_of("count");
  const int logits_ = Model::index_of("logits"), next_ids_ = Model::index_of("next_ids");
  const int cache_ = Model::index_of("model.layers.0.self_attn.k_cache");
  Model model_;
  const int64_t least_length_ = model_.tensor(ids_).dim[1];
  int32_t held_ = 0;  // the tokens in the cache
};

static void serve(const std::vector<std::string>& arguments) {
  const int64_t most_tokens = arguments.size() > 1 ? std::stoll(arguments[1]) : 100;
  Decoder decoder{safetensors::Checkpoint(arguments[0])};
  for (std::string line; std::getline(std::cin, line); std::cout << std::endl) {
    try {
      std::istringstream words(line);
      const std::vector<int32_t> prompt{std::istream_iterator<int32_t>(words), {}};
      if (!words.eof()) throw std::invalid_argument("a prompt is token ids, with spaces between them");
      for (const int32_t token : decoder.generate(prompt, most_tokens)) std::cout << token << ' ';
    } catch (const std::invalid_argument& error) {
      std::cout << "error: " << error.what();
    }
  }
}

int main(int argc, char** argv) { return run_main(argc, argv, 1, "generate CHECKPOINT [MOST_TOKENS]", serve); }
