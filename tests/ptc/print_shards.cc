// Prints the layouts that ptc/ predicts, so that test_dtensor.py can compare them with PyTorch's.
//
// Each line of input is {"spec", "shape", "mesh"}, and may have "seen": {"mesh", "boxes"}, each
// rank's [offset, shape] at an earlier save. Each line of output has every rank's array, as
// [shape, the numbers of its elements], or is null if the layout is not predicted.

#include <iostream>
#include <numeric>

#include "nlohmann/json.hpp"
#include "ptc/geometry/strided_copy.h"
#include "ptc/layout/layouts.h"
#include "ptc/manifest/manifest.h"

namespace ptc {
namespace {

using Json = nlohmann::json;

Dims ToDims(const std::vector<int64_t>& numbers) { return {numbers.begin(), numbers.end()}; }

LearnedLayout LearnedFrom(const Json& seen, const Spec& spec, const Tensor& tensor) {
  const Mesh mesh = ParseMesh(spec, seen.at("mesh").get<std::string>()).value();
  std::vector<Part> parts(mesh.size());
  std::vector<const Part*> pointers;
  for (int rank = 0; rank < mesh.size(); ++rank) {
    const Json& box = seen.at("boxes").at(rank);
    Array array{tensor.name, tensor.dtype, ToDims(box.at(1)), Array::Kind::kStated, tensor.shape};
    array.boxes = {{ToDims(box.at(0)), array.shape, Dims(array.shape.size())}};
    parts[rank] = LayOutSave(spec, mesh, rank, {array}, nullptr).value();
    pointers.push_back(&parts[rank]);
  }
  return Manifest::Build(spec, mesh, pointers, nullptr).value().learned(0);
}

Json Answer(const Json& request) {
  const Spec spec = ParseSpec(request.at("spec").dump()).value();
  const Mesh mesh = ParseMesh(spec, request.at("mesh").get<std::string>()).value();
  const Tensor tensor{"w", DType::kU8, ToDims(request.at("shape"))};
  const LearnedLayout learned =
      request.contains("seen") ? LearnedFrom(request.at("seen"), spec, tensor) : LearnedLayout();
  Layouts layouts = Layouts::Create(spec, mesh).value();
  const std::optional<Layout> layout = layouts.Predict(tensor, learned).value();
  if (!layout) return nullptr;

  std::vector<uint8_t> whole(Volume(tensor.shape));
  std::iota(whole.begin(), whole.end(), 0);
  Json arrays = Json::array();
  for (int rank = 0; rank < mesh.size(); ++rank) {
    const LocalArray array = layout->ArrayOf(rank);
    std::vector<uint8_t> elements(Volume(array.Shape()));
    std::vector<Piece> pieces;
    array.AppendPieces(0, {0, Volume(array.Shape())}, 0, pieces);
    for (const auto& [region, offset, strides] : pieces) {
      RunCopy(MakeCopy(PackedView(WholeBox(tensor.shape), 1), {region.box, offset, strides},
                       region.box, 1),
              reinterpret_cast<const std::byte*>(whole.data()),
              reinterpret_cast<std::byte*>(elements.data()));
    }
    arrays.push_back(Json::array({array.Shape(), elements}));
  }
  return arrays;
}

}  // namespace
}  // namespace ptc

int main() try {
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << ptc::Answer(ptc::Json::parse(line)) << "\n";
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
