// A minimum-cost flow, found by shortest paths, one row at a time. A row reaches a column directly,
// at the pair's full gain, or through one hub for its own kind and one for the column's, at the
// kinds' gain. So a block of like rows and columns costs one edge, not one for each pair.

#include "ptc/plan/assignment.h"

#include <algorithm>
#include <functional>

namespace ptc {
namespace {

// Gains are scaled by the number of rows, to make room for the tie-break.
__extension__ using Cost = __int128;
constexpr Cost kUnreached = Cost{1} << 120;

int64_t Lookup(const Gains::Sparse& gains, int row, int column) {
  const auto found = gains.find({row, column});
  return found == gains.end() ? 0 : found->second;
}

// Hash order would make plans differ between processes.
std::vector<std::pair<int, int>> SortedKeys(const Gains::Sparse& gains) {
  std::vector<std::pair<int, int>> keys;
  keys.reserve(gains.size());
  for (const auto& [key, gain] : gains) keys.push_back(key);
  std::sort(keys.begin(), keys.end());
  return keys;
}

class Network {
 public:
  explicit Network(const Gains& gains)
      : size_(gains.row_kinds.size()), sink_(4 * size_), vertices_(sink_ + 1) {
    // Edges are added from the sink backwards, which lets AddEdge set the potentials.
    const Cost scale = size_ + 1;
    for (int column = 0; column < size_; ++column) {
      AddEdge(Column(column), sink_, 0);
      AddEdge(ColumnHub(gains.column_kinds[column]), Column(column), 0);
    }
    for (const auto& [from, to] : SortedKeys(gains.of_kinds)) {
      AddEdge(RowHub(from), ColumnHub(to), -scale * Lookup(gains.of_kinds, from, to), size_);
    }
    for (int row = 0; row < size_; ++row) {
      AddEdge(row, Column(row), -scale * gains.At(row, row) - 1);
      AddEdge(row, RowHub(gains.row_kinds[row]), 0);
      AddEdge(row, sink_, 0);
    }
    for (const auto& [row, column] : SortedKeys(gains.of_pairs)) {
      if (row != column) AddEdge(row, Column(column), -scale * gains.At(row, column));
    }
  }

  std::vector<int> Solve() {
    // Any order gives an optimum, but in this one no row is in the way of one that stays put.
    std::vector<int> others;
    for (int row = 0; row < size_; ++row) {
      if (PrefersDiagonal(row)) {
        Augment(row);
      } else {
        others.push_back(row);
      }
    }
    for (const int row : others) Augment(row);

    std::vector<int> columns(size_);
    std::vector<size_t> cursors(vertices_.size());
    for (int row = 0; row < size_; ++row) {
      int vertex = row;
      while (vertex != sink_ && !IsColumn(vertex)) {
        const std::vector<int>& edges = vertices_[vertex].edges;
        size_t& cursor = cursors[vertex];
        while (edges[cursor] % 2 != 0 || edges_[edges[cursor] ^ 1].capacity == 0) ++cursor;
        --edges_[edges[cursor] ^ 1].capacity;
        vertex = edges_[edges[cursor]].to;
      }
      columns[row] = vertex == sink_ ? -1 : vertex - size_;
    }
    return columns;
  }

 private:
  // An edge has an even index, and the next one is its reverse.
  struct Edge {
    Cost cost = 0;
    int to = 0;
    int capacity = 0;
  };
  struct Vertex {
    // No edge with capacity costs less than the drop in potential along it.
    Cost potential = 0;
    Cost distance = kUnreached;
    int via = -1;
    size_t first_free = 0;
    std::vector<int> edges;
  };

  int Column(int column) const { return size_ + column; }
  int RowHub(int kind) const { return 2 * size_ + kind; }
  int ColumnHub(int kind) const { return 3 * size_ + kind; }
  bool IsColumn(int vertex) const { return vertex >= size_ && vertex < 2 * size_; }
  bool IsColumnHub(int vertex) const { return vertex >= 3 * size_ && vertex < sink_; }

  void AddEdge(int from, int to, Cost cost, int capacity = 1) {
    vertices_[from].edges.push_back(edges_.size());
    edges_.push_back({cost, to, capacity});
    vertices_[to].edges.push_back(edges_.size());
    edges_.push_back({-cost, from, 0});
    vertices_[from].potential = std::min(vertices_[from].potential, cost + vertices_[to].potential);
  }

  void Relax(const Vertex& from, int index) {
    const Edge& edge = edges_[index];
    if (edge.capacity == 0) return;
    Vertex& to = vertices_[edge.to];
    const Cost distance = from.distance + edge.cost + to.potential - from.potential;
    if (distance >= to.distance || distance >= vertices_[sink_].distance) return;
    if (to.distance == kUnreached) reached_.push_back(edge.to);
    to.distance = distance;
    to.via = index;
    heap_.emplace_back(distance, edge.to);
    std::push_heap(heap_.begin(), heap_.end(), std::greater<>());
    // Seeing a free column at once ends the search before it spreads over all its equals.
    if (IsColumn(edge.to)) Relax(to, to.edges[0]);
    if (!IsColumnHub(edge.to)) return;
    // A hub's first edges lead to its columns, and a column that is taken stays so.
    for (; to.first_free < to.edges.size() && to.edges[to.first_free] % 2 == 0; ++to.first_free) {
      const int next = to.edges[to.first_free];
      if (edges_[vertices_[edges_[next].to].edges[0]].capacity > 0) return Relax(to, next);
    }
  }

  // Whether no column is better for the row than the one on the diagonal.
  bool PrefersDiagonal(int row) const {
    return edges_[vertices_[row].edges[0]].cost == vertices_[row].potential;
  }

  void Augment(int row) {
    vertices_[row].distance = 0;
    reached_ = {row};
    heap_ = {{0, row}};
    while (heap_.front().first < vertices_[sink_].distance) {
      std::pop_heap(heap_.begin(), heap_.end(), std::greater<>());
      const auto [distance, index] = heap_.back();
      heap_.pop_back();
      const Vertex& vertex = vertices_[index];
      if (distance > vertex.distance) continue;
      for (const int edge : vertex.edges) {
        Relax(vertex, edge);
        if (vertices_[sink_].distance == distance) break;
      }
    }
    for (int vertex = sink_; vertex != row;) {
      const int via = vertices_[vertex].via;
      --edges_[via].capacity;
      ++edges_[via ^ 1].capacity;
      vertex = edges_[via ^ 1].to;
    }
    const Cost length = vertices_[sink_].distance;
    for (const int index : reached_) {
      Vertex& vertex = vertices_[index];
      if (vertex.distance < length) vertex.potential += length - vertex.distance;
      vertex.distance = kUnreached;
    }
  }

  int size_;
  int sink_;
  std::vector<Vertex> vertices_;
  std::vector<Edge> edges_;
  std::vector<int> reached_;
  std::vector<std::pair<Cost, int>> heap_;
};

}  // namespace

int64_t Gains::At(int row, int column) const {
  return Lookup(of_kinds, row_kinds[row], column_kinds[column]) + Lookup(of_pairs, row, column);
}

std::vector<int> Assign(const Gains& gains) { return Network(gains).Solve(); }

}  // namespace ptc
