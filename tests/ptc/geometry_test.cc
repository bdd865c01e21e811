// Boxes, overlays and strided copies.

#include <algorithm>
#include <map>
#include <numeric>
#include <random>

#include "ptc/geometry/overlay.h"
#include "ptc/geometry/strided_copy.h"
#include "tests/status_matchers.h"

namespace ptc {
namespace {

using testing::ElementsAre;

constexpr int kSide = 6;
constexpr int kRounds = 300;

Box RandomBox(std::mt19937& random, int dimensions) {
  Box box;
  for (int dim = 0; dim < dimensions; ++dim) {
    const int64_t begin = random() % kSide;
    box.push_back({begin, begin + 1 + static_cast<int64_t>(random() % (kSide - begin))});
  }
  return box;
}

// The boxes' elements, box after box and row-major, as numbers in a cube of kSide.
std::vector<int> ElementsOf(absl::Span<const Box> boxes) {
  std::vector<int> all;
  for (const Box& box : boxes) {
    std::vector<int> elements = {0};
    for (const Range& range : box) {
      for (const int outer : std::exchange(elements, {})) {
        for (int index = range.begin; index < range.end; ++index) {
          elements.push_back(outer * kSide + index);
        }
      }
    }
    all.insert(all.end(), elements.begin(), elements.end());
  }
  return all;
}

std::vector<int> Sorted(std::vector<int> numbers) {
  std::sort(numbers.begin(), numbers.end());
  return numbers;
}

TEST(BoxTest, SlicesJoinToTheBoxInOrder) {
  for (int seed = 0; seed < kRounds; ++seed) {
    std::mt19937 random(seed);
    const Box box = RandomBox(random, seed % 4);
    const int64_t limit = 1 + random() % 40;
    const std::vector<Box> slices = Slice(box, limit);
    ASSERT_EQ(ElementsOf(slices), ElementsOf({box})) << "seed " << seed;
    for (const Box& slice : slices) ASSERT_LE(Volume(slice), limit) << "seed " << seed;
  }
}

TEST(BoxTest, SubtractOverlayAndCoalesceAgreeWithSingleElements) {
  for (int seed = 0; seed < kRounds; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    std::mt19937 random(seed);
    const Dims shape(seed % 4, kSide);
    std::vector<Box> boxes(random() % 6);
    std::vector<LabelledBox> labelled;
    std::vector<const Box*> pointers;
    std::map<int, std::vector<int>> expected;
    for (int label = 0; label < boxes.size(); ++label) {
      boxes[label] = RandomBox(random, shape.size());
      labelled.push_back({&boxes[label], label});
      pointers.push_back(&boxes[label]);
      for (const int element : ElementsOf({boxes[label]})) expected[element].push_back(label);
    }
    std::map<int, std::vector<int>> found;
    Overlay(labelled, [&](const Box& cell, absl::Span<const int> labels) {
      for (const int element : ElementsOf({cell})) {
        found[element].insert(found[element].end(), labels.begin(), labels.end());
      }
    });
    ASSERT_EQ(found, expected);

    std::vector<int> rest = ElementsOf({WholeBox(shape)});
    std::erase_if(rest, [&](int element) { return expected.contains(element); });
    ASSERT_EQ(Sorted(ElementsOf(Subtract(WholeBox(shape), boxes))), rest);
    ASSERT_EQ(Sorted(ElementsOf(Uncovered(shape, pointers))), rest);
    ASSERT_TRUE(SameElements(Coalesce(boxes), boxes));
    ASSERT_EQ(SameElements(boxes, {WholeBox(shape)}), rest.empty());
  }
}

TEST(BoxTest, CoalesceJoinsNeighbours) {
  EXPECT_THAT(Coalesce({{{0, 2}, {4, 8}}, {{2, 3}, {0, 8}}, {{0, 2}, {0, 4}}, {{5, 5}, {0, 8}}}),
              ElementsAre(Box{{0, 3}, {0, 8}}));
}

TEST(StridedCopyTest, CopiesExactlyTheBox) {
  for (int seed = 0; seed < kRounds; ++seed) {
    std::mt19937 random(seed);
    const Box from = RandomBox(random, seed % 4);
    const Box to = RandomBox(random, seed % 4);
    const std::optional<Box> box = Intersect(from, to);
    if (!box) continue;
    const std::vector<int> source = ElementsOf({from});
    std::vector<int> target(Volume(to), -1);
    RunCopy(MakeCopy(PackedView(from, 4), PackedView(to, 4), *box, 4),
            reinterpret_cast<const std::byte*>(source.data()),
            reinterpret_cast<std::byte*>(target.data()));
    std::vector<int> expected = ElementsOf({to});
    for (int& element : expected) {
      if (!std::binary_search(source.begin(), source.end(), element)) element = -1;
    }
    ASSERT_EQ(target, expected) << "seed " << seed;
  }
}

TEST(StridedCopyTest, JoinsRunsAndReachesBeyond4GiB) {
  const Box whole = WholeBox({1 << 20, 4, 1 << 10});
  const Box rows = {{1 << 19, 1 << 20}, {0, 4}, {0, 1 << 10}};
  const Copy one_run = MakeCopy(PackedView(whole, 4), PackedView(rows, 4), rows, 4);
  EXPECT_EQ(one_run.source_offset_bytes, int64_t{8} << 30);
  EXPECT_EQ(one_run.run_bytes, int64_t{8} << 30);
  EXPECT_THAT(one_run.counts, ElementsAre());

  const Box columns = {{0, 1 << 20}, {0, 4}, {8, 16}};
  const Copy strided = MakeCopy(PackedView(whole, 4), PackedView(columns, 4), columns, 4);
  EXPECT_EQ(strided.run_bytes, 32);
  EXPECT_THAT(strided.counts, ElementsAre(4 << 20));
}

}  // namespace
}  // namespace ptc
