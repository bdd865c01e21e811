#include "ptc/layout/builtin_specs.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "ptc/dtype.h"
#include "ptc/geometry/box.h"
#include "ptc/status.h"

namespace ptc {
namespace {

// 0 stands for a size that the family lacks, or derives from `hidden` and `heads`.
struct Sizes {
  int64_t layers = 0;
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t ffn = 0;
  int64_t vocab = 0;
  int64_t positions = 0;
  int64_t experts = 0;
  int64_t head_size = 0;
  // Whether one tensor holds the gate's and the up projection, of all experts if there are some.
  bool fused_mlp = false;
};

struct Model {
  void Add(const std::string& name, Dims shape) { parameters.emplace_back(name, std::move(shape)); }
  void AddWithBias(const std::string& module, const Dims& shape, int64_t bias_size) {
    Add(module + ".weight", shape);
    Add(module + ".bias", {bias_size});
  }

  // Patterns and splits are as they appear in JSON.
  struct Rule {
    const char* match;
    const char* stages = "";
    std::string split;
  };

  const char* layer_pattern = R"(layers\\.(\\d+)\\.)";
  // Whole members of the top-level object.
  std::vector<std::string> extras;
  std::vector<Rule> rules;
  // Of a weight that the first and the last stage share.
  const char* tied_pattern = nullptr;
  // In the order in which flat buffers join them.
  std::vector<std::pair<std::string, Dims>> parameters;
};

constexpr const char* kFirst = R"("first")";
constexpr const char* kLast = R"("last")";
constexpr const char* kBothEnds = R"("first", "last")";
constexpr const char* kHalves = R"(, "sections": 2)";

template <typename... Options>
std::string Tp(int dim, const Options&... options) {
  return absl::StrCat(R"({"axis": "tp", "dim": )", dim, options..., "}");
}

std::string Unit(int64_t size) { return absl::StrCat(R"(, "unit": )", size); }

// Conv1D stores its weight as [in, out], so the output features are the last dimension.
Model Gpt2(const Sizes& sizes) {
  const int64_t hidden = sizes.hidden;
  Model model{.layer_pattern = R"(\\bh\\.(\\d+)\\.)", .tied_pattern = R"(wte\\.)"};
  model.extras = {R"("tied": [{"name": "lm_head.weight", "to": "transformer.wte.weight"}])"};
  model.rules = {
      {R"(wte\\.|lm_head\\.)", kBothEnds, Tp(0)},
      {R"(wpe\\.)", kFirst},
      {R"(ln_f\\.)", kLast},
      {R"(attn\\.c_attn\\.)", "", Tp(-1, R"(, "sections": 3)", Unit(sizes.head_size))},
      {R"(attn\\.c_proj\\.weight)", "", Tp(0, Unit(sizes.head_size))},
      {R"(mlp\\.c_fc\\.)", "", Tp(-1)},
      {R"(mlp\\.c_proj\\.weight)", "", Tp(0)},
  };
  model.Add("transformer.wte.weight", {sizes.vocab, hidden});
  model.Add("transformer.wpe.weight", {sizes.positions, hidden});
  for (int layer = 0; layer < sizes.layers; ++layer) {
    const std::string block = absl::StrCat("transformer.h.", layer, ".");
    model.AddWithBias(block + "ln_1", {hidden}, hidden);
    model.AddWithBias(block + "attn.c_attn", {hidden, 3 * hidden}, 3 * hidden);
    model.AddWithBias(block + "attn.c_proj", {hidden, hidden}, hidden);
    model.AddWithBias(block + "ln_2", {hidden}, hidden);
    model.AddWithBias(block + "mlp.c_fc", {hidden, sizes.ffn}, sizes.ffn);
    model.AddWithBias(block + "mlp.c_proj", {sizes.ffn, hidden}, hidden);
  }
  model.AddWithBias("transformer.ln_f", {hidden}, hidden);
  return model;
}

// With experts, it is Mixtral: as its files have it, or stacked, as transformers 5 holds it.
Model Llama(const Sizes& sizes) {
  const int64_t hidden = sizes.hidden;
  const int64_t queries = sizes.heads * sizes.head_size;
  const int64_t keys = sizes.kv_heads * sizes.head_size;
  const bool stacked = sizes.fused_mlp;
  const bool sparse = sizes.experts > 0 && !stacked;
  Model model;
  if (sparse) {
    model.extras = {absl::StrFormat(R"("experts": {"pattern": "experts\\.(\\d+)\\.", "count": %d})",
                                    sizes.experts)};
  }
  model.rules = {
      {R"(embed_tokens\\.)", kFirst, Tp(0)},
      {R"(lm_head\\.)", kLast, Tp(0)},
      {R"(model\\.norm\\.)", kLast},
      {R"(q_proj\\.)", "", Tp(0, Unit(sizes.head_size))},
      {R"([kv]_proj\\.)", "", Tp(0, Unit(sizes.head_size), R"(, "replicate": true)")},
      {R"(o_proj\\.weight)", "", Tp(1, Unit(sizes.head_size))},
  };
  if (stacked) {
    const std::string ep = R"({"axis": "ep", "dim": 0}, )";
    model.rules.push_back({R"(experts\\.gate_up_proj)", "", ep + Tp(1, kHalves)});
    model.rules.push_back({R"(experts\\.down_proj)", "", ep + Tp(2)});
  } else {
    model.rules.push_back({sparse ? R"(\\.w[13]\\.)" : R"((gate|up)_proj\\.)", "", Tp(0)});
    model.rules.push_back({sparse ? R"(\\.w2\\.)" : R"(down_proj\\.weight)", "", Tp(1)});
  }
  model.Add("model.embed_tokens.weight", {sizes.vocab, hidden});
  for (int layer = 0; layer < sizes.layers; ++layer) {
    const std::string block = absl::StrCat("model.layers.", layer, ".");
    model.Add(block + "self_attn.q_proj.weight", {queries, hidden});
    model.Add(block + "self_attn.k_proj.weight", {keys, hidden});
    model.Add(block + "self_attn.v_proj.weight", {keys, hidden});
    model.Add(block + "self_attn.o_proj.weight", {hidden, queries});
    if (stacked) {
      model.Add(block + "mlp.gate.weight", {sizes.experts, hidden});
      model.Add(block + "mlp.experts.gate_up_proj", {sizes.experts, 2 * sizes.ffn, hidden});
      model.Add(block + "mlp.experts.down_proj", {sizes.experts, hidden, sizes.ffn});
    } else if (sparse) {
      model.Add(block + "block_sparse_moe.gate.weight", {sizes.experts, hidden});
    } else {
      model.Add(block + "mlp.gate_proj.weight", {sizes.ffn, hidden});
      model.Add(block + "mlp.up_proj.weight", {sizes.ffn, hidden});
      model.Add(block + "mlp.down_proj.weight", {hidden, sizes.ffn});
    }
    for (int number = 0; sparse && number < sizes.experts; ++number) {
      const std::string expert = absl::StrCat(block, "block_sparse_moe.experts.", number, ".");
      model.Add(expert + "w1.weight", {sizes.ffn, hidden});
      model.Add(expert + "w2.weight", {hidden, sizes.ffn});
      model.Add(expert + "w3.weight", {sizes.ffn, hidden});
    }
    model.Add(block + "input_layernorm.weight", {hidden});
    model.Add(block + "post_attention_layernorm.weight", {hidden});
  }
  model.Add("model.norm.weight", {hidden});
  model.Add("lm_head.weight", {sizes.vocab, hidden});
  return model;
}

// The rows of linear_qkv go group by group already, so a plain cut is right for any TP.
Model MegatronGpt(const Sizes& sizes) {
  const int64_t hidden = sizes.hidden;
  const int64_t qkv = (sizes.heads + 2 * sizes.kv_heads) * sizes.head_size;
  const bool swiglu = sizes.fused_mlp;
  Model model{.tied_pattern = R"(word_embeddings\\.)"};
  model.extras = {
      R"("tied": [{"name": "output_layer.weight", "to": "embedding.word_embeddings.weight"}])"};
  model.rules = {
      {R"(word_embeddings\\.|output_layer\\.)", kBothEnds, Tp(0, R"(, "pad": 128)")},
      {R"(position_embeddings\\.)", kFirst},
      {R"(final_layernorm\\.)", kLast},
      {swiglu ? R"(linear_qkv\\.(weight|bias))" : R"(linear_(qkv|fc1)\\.(weight|bias))", "", Tp(0)},
      {R"(linear_(proj|fc2)\\.weight)", "", Tp(1)},
  };
  if (swiglu) model.rules.push_back({R"(linear_fc1\\.(weight|bias))", "", Tp(0, kHalves)});
  model.Add("embedding.word_embeddings.weight", {sizes.vocab, hidden});
  model.Add("embedding.position_embeddings.weight", {sizes.positions, hidden});
  const auto add_normed = [&](const std::string& module, int64_t rows) {
    model.Add(module + ".layer_norm_weight", {hidden});
    model.Add(module + ".layer_norm_bias", {hidden});
    model.AddWithBias(module, {rows, hidden}, rows);
  };
  for (int layer = 0; layer < sizes.layers; ++layer) {
    const std::string block = absl::StrCat("decoder.layers.", layer, ".");
    model.AddWithBias(block + "self_attention.linear_proj", {hidden, sizes.heads * sizes.head_size},
                      hidden);
    add_normed(block + "self_attention.linear_qkv", qkv);
    add_normed(block + "mlp.linear_fc1", swiglu ? 2 * sizes.ffn : sizes.ffn);
    model.AddWithBias(block + "mlp.linear_fc2", {hidden, sizes.ffn}, hidden);
  }
  model.AddWithBias("decoder.final_layernorm", {hidden}, hidden);
  return model;
}

struct Preset {
  const char* name;
  Model (*family)(const Sizes&);
  Sizes sizes;
};

constexpr Sizes kLlama8b = {32, 4096, 32, 8, 14336, 128256};
constexpr Sizes kMixtral8x7b = {32, 4096, 32, 8, 14336, 32000, 0, 8};
constexpr std::array<Preset, 12> kPresets = {{
    {"gpt2", Gpt2, {12, 768, 12, 0, 0, 50257, 1024}},
    {"gpt2-medium", Gpt2, {24, 1024, 16, 0, 0, 50257, 1024}},
    {"gpt2-large", Gpt2, {36, 1280, 20, 0, 0, 50257, 1024}},
    {"gpt2-xl", Gpt2, {48, 1600, 25, 0, 0, 50257, 1024}},
    {"llama", Llama, kLlama8b},
    {"llama3-8b", Llama, kLlama8b},
    {"llama3-70b", Llama, {80, 8192, 64, 8, 28672, 128256}},
    {"llama3-405b", Llama, {126, 16384, 128, 8, 53248, 128256}},
    {"mixtral", Llama, kMixtral8x7b},
    {"mixtral-8x7b", Llama, kMixtral8x7b},
    {"mixtral-8x22b", Llama, {56, 6144, 48, 8, 16384, 32000, 0, 8}},
    {"megatron-gpt", MegatronGpt, {24, 1024, 16, 0, 0, 50257, 1024}},
}};

struct Options {
  Sizes sizes;
  DType dtype = DType::kBF16;
  std::string shard = "none";
  std::optional<std::string> mlp;
};

absl::Status ReadOption(absl::string_view text, Options& options) {
  struct SizeOption {
    const char* key;
    int64_t Sizes::* size;
    int64_t max;
  };
  constexpr int64_t kLarge = 1 << 24;
  constexpr std::array<SizeOption, 9> kSizeOptions = {{{"layers", &Sizes::layers, 256},
                                                       {"hidden", &Sizes::hidden, kLarge},
                                                       {"heads", &Sizes::heads, kLarge},
                                                       {"kv_heads", &Sizes::kv_heads, kLarge},
                                                       {"head_size", &Sizes::head_size, kLarge},
                                                       {"ffn", &Sizes::ffn, kLarge},
                                                       {"vocab", &Sizes::vocab, kLarge},
                                                       {"positions", &Sizes::positions, kLarge},
                                                       {"experts", &Sizes::experts, 512}}};
  const auto [key, value] =
      std::pair<std::string, std::string>(absl::StrSplit(text, absl::MaxSplits('=', 1)));
  if (key == "dtype") {
    PTC_ASSIGN_OR_RETURN(options.dtype, ParseDType(value));
    return absl::OkStatus();
  }
  if (key == "mlp") {
    options.mlp = value;
    return absl::OkStatus();
  }
  if (key == "shard") {
    options.shard = value;
    for (const char* known : {"none", "fsdp", "zero1", "zero2", "zero3", "megatron"}) {
      if (value == known) return absl::OkStatus();
    }
    return absl::InvalidArgumentError("shard must be none, fsdp, zero1, zero2, zero3 or megatron");
  }
  std::string keys;
  for (const SizeOption& option : kSizeOptions) {
    absl::StrAppend(&keys, option.key, ", ");
    if (key != option.key) continue;
    int64_t& size = options.sizes.*option.size;
    if (absl::SimpleAtoi(value, &size) && size >= 1 && size <= option.max) return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrFormat("%s must be a whole number from 1 to %d", key, option.max));
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("unknown option '%s'; the options are %smlp, dtype, shard", key, keys));
}

std::string List(const char* key, const std::vector<std::string>& items) {
  return absl::StrCat("\"", key, "\": [\n    ", absl::StrJoin(items, ",\n    "), "\n  ]");
}

std::vector<std::string> RulesOf(std::vector<Model::Rule> rules, bool fsdp) {
  if (fsdp) rules.push_back({""});
  std::vector<std::string> items;
  for (Model::Rule& rule : rules) {
    std::string& item = items.emplace_back(absl::StrCat(R"({"match": ")", rule.match, "\""));
    if (*rule.stages != '\0') absl::StrAppend(&item, R"(, "stages": [)", rule.stages, "]");
    if (fsdp) {
      absl::StrAppend(&rule.split, rule.split.empty() ? "" : ", ", R"({"axis": "dp", "dim": 0})");
    }
    if (!rule.split.empty()) absl::StrAppend(&item, R"(, "split": [)", rule.split, "]");
    item += "}";
  }
  return items;
}

std::string FlatBufferOf(const Model& model, const std::string& state, const std::string& style) {
  std::string item = absl::StrFormat(R"({"name": "%s", "match": "%s", "style": "%s")",
                                     state.empty() ? "weights" : state,
                                     state.empty() ? "" : "^" + state + R"(\\.)", style);
  if (style == "megatron") {
    item += R"(, "axis": ["dp", "cp"])";
    if (model.tied_pattern)
      absl::StrAppend(&item, R"(, "shared_embedding": ")", model.tied_pattern, "\"");
  }
  return item + "}";
}

std::string ToJson(const Model& model, const Options& options) {
  std::vector<std::string> members = {absl::StrFormat(R"("layers": {"pattern": "%s", "count": %d})",
                                                      model.layer_pattern, options.sizes.layers)};
  members.insert(members.end(), model.extras.begin(), model.extras.end());
  members.push_back(List("rules", RulesOf(model.rules, options.shard == "fsdp")));

  // The weights come last: ZeRO-3's buffer for them takes all that the others leave.
  std::vector<std::string> states = {"master", "exp_avg", "exp_avg_sq", ""};
  if (ElementBytes(options.dtype) >= 4) states.erase(states.begin());
  std::vector<std::string> buffers;
  std::vector<std::string> tensors;
  for (const std::string& state : states) {
    if (state.empty() ? options.shard == "zero3"
                      : options.shard != "none" && options.shard != "fsdp") {
      buffers.push_back(FlatBufferOf(model, state, options.shard));
    }
    for (const auto& [name, shape] : model.parameters) {
      tensors.push_back(absl::StrFormat(
          R"({"name": "%s%s", "dtype": "%s", "shape": %s})", state.empty() ? "" : state + ".", name,
          ToString(state.empty() ? options.dtype : DType::kF32), ToString(shape)));
    }
  }
  if (!buffers.empty()) members.push_back(List("flat", buffers));
  members.push_back(List("tensors", tensors));
  return absl::StrCat("{\n  ", absl::StrJoin(members, ",\n  "), "\n}\n");
}

}  // namespace

absl::StatusOr<std::string> BuiltinSpec(absl::string_view name_and_options) {
  const std::vector<std::string> words = absl::StrSplit(std::string(name_and_options), ',');
  const auto* const preset =
      std::find_if(kPresets.begin(), kPresets.end(),
                   [&](const Preset& known) { return words[0] == known.name; });
  if (preset == kPresets.end()) {
    const auto format = [](std::string* out, const Preset& known) { *out += known.name; };
    return absl::NotFoundError(absl::StrFormat("no built-in spec is named '%s'; there are %s",
                                               words[0], absl::StrJoin(kPresets, ", ", format)));
  }
  Options options{preset->sizes};
  for (size_t index = 1; index < words.size(); ++index) {
    PTC_RETURN_IF_ERROR(ReadOption(words[index], options));
  }
  Sizes& sizes = options.sizes;
  if (sizes.head_size == 0 && sizes.hidden % sizes.heads != 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("heads (%d) does not divide hidden (%d)", sizes.heads, sizes.hidden));
  }
  if (sizes.experts > 0 && preset->family != Llama) {
    return absl::InvalidArgumentError(absl::StrCat(preset->name, " has no experts"));
  }
  sizes.fused_mlp = options.mlp.has_value();
  const bool mlp_fits = (options.mlp == "stacked" && sizes.experts > 0) ||
                        (options.mlp == "swiglu" && preset->family == MegatronGpt);
  if (sizes.fused_mlp && !mlp_fits) {
    return absl::InvalidArgumentError(
        "mlp must be stacked, for a model with experts, or swiglu, for megatron-gpt");
  }
  if (sizes.head_size == 0) sizes.head_size = sizes.hidden / sizes.heads;
  if (sizes.kv_heads == 0) sizes.kv_heads = sizes.heads;
  if (sizes.ffn == 0) sizes.ffn = 4 * sizes.hidden;
  return ToJson(preset->family(sizes), options);
}

}  // namespace ptc
