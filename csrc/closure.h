// Decodes rules of the form "label a requires label b" by finding a maximum-weight closure.
//
// A positive score is an excess at its label, and a negative score a deficit. Each edge from a label to one that it
// requires has infinite capacity. At maximum flow, the labels reachable from the remaining excess are the source side
// of a minimum cut, which is the smallest maximum-weight closure (Picard 1976).
//
// The flow is found by the pseudoflow algorithm (Hochbaum 2008). The edges with a positive flow form a forest, and only
// its roots have an excess or a deficit. A tree with an excess merges into a tree that it requires, and pushes its
// excess to the new root. So the search never follows an edge backward, except within a tree.
#pragma once

#include "decoding.h"

namespace fastloss {

class ClosureSolver {
 public:
  // Label v requires edge_heads[edge_starts[v]] up to edge_heads[edge_starts[v + 1] - 1]. The solver is fastest if
  // label_order has the required labels first.
  explicit ClosureSolver(const DecodeArgs& args)
      : edge_starts_(args.tables[0]),
        edge_heads_(args.tables[1]),
        label_order_(args.tables[2]),
        nodes_(label_order_.size),
        heights_(label_order_.size),
        height_counts_(label_order_.size + 2),
        sources_(label_order_.size),
        reached_(label_order_.size) {}

  void solve_row(const double* scores, uint8_t* selected) {
    const int num_labels = int(label_order_.size);
    int num_sources = 0, num_deficits = 0;
    for (int v = 0; v < num_labels; ++v) {
      nodes_[v] = {scores[v], kNoNode, kNoNode, kNoNode, kNoNode, edge_starts_[v], false};
      heights_[v] = scores[v] >= 0;
      num_deficits += heights_[v] == 0;
      sources_[num_sources] = label_order_[v];
      num_sources += scores[label_order_[v]] > 0;
    }
    std::fill(height_counts_.begin(), height_counts_.end(), 0);
    height_counts_[0] = num_deficits;
    height_counts_[1] = num_labels - num_deficits;
    search_budget_ = 0;
    for (int i = 0; i < num_sources; ++i) {
      active_roots_.assign(1, sources_[i]);
      while (!active_roots_.empty()) {
        const int root = active_roots_.back();
        active_roots_.pop_back();
        if (selected[root]) continue;
        // A path to a deficit would visit every lower height.
        const bool is_known_closed = heights_[root] >= num_labels || height_counts_[heights_[root] - 1] == 0;
        if ((is_known_closed || ++search_budget_ > 0) && select_if_closed(root, selected)) continue;
        merge_or_relabel(root);
      }
    }
  }

 private:
  static constexpr int kNoNode = -1;

  struct Node {
    double amount;  // a root's excess; for any other node, the flow on the edge between it and its parent
    int parent, first_child, next_sibling, previous_sibling;
    int next_edge;  // its earlier edges lead to no lower node, until it is relabeled
    bool requires_parent;
  };

  void set_height(int v, int height) {
    --height_counts_[heights_[v]];
    ++height_counts_[heights_[v] = height];
  }

  void attach_node(int v, int parent) {
    Node& node = nodes_[v];
    node.parent = parent;
    node.previous_sibling = kNoNode;
    node.next_sibling = std::exchange(nodes_[parent].first_child, v);
    if (node.next_sibling != kNoNode) nodes_[node.next_sibling].previous_sibling = v;
  }

  void detach_node(int v) {
    Node& node = nodes_[v];
    const int previous = node.previous_sibling, next = node.next_sibling;
    (previous == kNoNode ? nodes_[node.parent].first_child : nodes_[previous].next_sibling) = next;
    if (next != kNoNode) nodes_[next].previous_sibling = previous;
    node.parent = kNoNode;
  }

  // Selects the labels reachable from `root` in the residual graph, unless one has a deficit. A failed search is
  // charged to `search_budget_`, so that such searches cost no more than the rest of the algorithm.
  bool select_if_closed(int root, uint8_t* selected) {
    int num_reached = 0;
    bool is_closed = true;
    auto visit = [&](int v) {
      if (selected[v]) return;
      selected[v] = true;
      reached_[num_reached++] = v;
      is_closed &= heights_[v] > 0;
    };
    visit(root);
    for (int i = 0; i < num_reached && is_closed; ++i) {
      const int v = reached_[i];
      for (int edge = edge_starts_[v]; edge < edge_starts_[v + 1]; ++edge) visit(edge_heads_[edge]);
      if (!is_closed) break;
      if (nodes_[v].parent != kNoNode) visit(nodes_[v].parent);
      for (int child = nodes_[v].first_child; child != kNoNode; child = nodes_[child].next_sibling) visit(child);
    }
    for (int i = 0; i < num_reached; ++i) {
      selected[reached_[i]] = is_closed;
      if (is_closed) set_height(reached_[i], int(height_counts_.size()) - 1);
    }
    if (!is_closed) search_budget_ -= num_reached;
    return is_closed;
  }

  // Searches the nodes at the height of `root`, depth first, for an edge to a lower node. Raises those without one.
  void merge_or_relabel(int root) {
    const int height = heights_[root];
    for (int v = root;;) {
      ++search_budget_;
      for (int& edge = nodes_[v].next_edge; edge < edge_starts_[v + 1]; ++edge) {
        if (heights_[edge_heads_[edge]] == height - 1) return merge_trees(root, v, edge_heads_[edge]);
      }
      int child = nodes_[v].first_child;
      while (true) {
        while (child != kNoNode && heights_[child] != height) child = nodes_[child].next_sibling;
        if (child != kNoNode) break;
        set_height(v, height + 1);
        nodes_[v].next_edge = edge_starts_[v];
        if (v == root) return active_roots_.push_back(root);
        child = nodes_[v].next_sibling;
        v = nodes_[v].parent;
      }
      v = child;
    }
  }

  // Makes `v` the root of its tree by reversing the path to `root`, and attaches it to `parent`, which it requires.
  void merge_trees(int root, int v, int parent) {
    double amount = 0;
    for (bool requires_parent = true; v != kNoNode;) {
      Node& node = nodes_[v];
      const int old_parent = node.parent;
      if (old_parent != kNoNode) detach_node(v);
      attach_node(v, parent);
      std::swap(amount, node.amount);
      requires_parent = !std::exchange(node.requires_parent, requires_parent);
      parent = std::exchange(v, old_parent);
    }
    push_excess(root, amount);
  }

  // Pushes `excess` from `v` to its root. An edge whose flow falls to 0 leaves the tree, and the remainder stays below.
  void push_excess(int v, double excess) {
    while (nodes_[v].parent != kNoNode) {
      Node& node = nodes_[v];
      const int parent = node.parent;
      if (node.requires_parent || node.amount > excess) {
        node.amount += node.requires_parent ? excess : -excess;
      } else {
        std::swap(excess, node.amount);
        node.amount -= excess;
        detach_node(v);
        if (node.amount > 0) active_roots_.push_back(v);
      }
      v = parent;
    }
    const bool had_excess = nodes_[v].amount > 0;  // then it is active already, or a later source
    nodes_[v].amount += excess;
    if (nodes_[v].amount >= 0 && heights_[v] == 0) set_height(v, 1);
    if (nodes_[v].amount > 0 && !had_excess) active_roots_.push_back(v);
  }

  IndexArray edge_starts_, edge_heads_, label_order_;
  std::vector<Node> nodes_;
  // A height is a lower bound on the distance to a deficit, and is 0 only at one. No child is lower than its parent.
  std::vector<int> heights_, height_counts_;
  std::vector<int> sources_, active_roots_, reached_;
  int64_t search_budget_ = 0;  // in nodes
};

}  // namespace fastloss
