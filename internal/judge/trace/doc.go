// Package trace asks the evaluator what becomes of each frontend's connections, and keeps the answers current.
//
// It asks two questions. The first is what kube-proxy's rules do: which endpoints they send each client to, and whether
// they masquerade it. Only those rules and other programs' NAT are run for it, so no firewall, however large, can delay
// it. The second is whether the connections then complete. It runs every rule, for each origin as a whole, and finds a
// block only when every fork fails. It has a budget of work, and is caught up with as that allows.
//
// Each answer to the first question notes the chains, keys and elements that it looked at. So after a change, only
// the frontends that it can affect are traced again.
//
// The first question covers every source address: it notes how far each test's answer holds, and goes on from there. So
// source ranges are compared as sets. A hairpin is a fork of the same evaluation, and endpoints are taken 256 at a
// time, so the work is linear in them and the memory bounded.
//
// Shared chains are indexed by destination, which makes a trace independent of the number of Services. iptables mode
// shuffles its dispatch chain at every sync, so the old and new indexes are compared by key. Frontends that no test
// tells apart share one trace.
//
// A chain that kube-proxy's rules lead to is its own, whatever its name. So a new layout needs no change here unless it
// uses a new expression, and until then the family is unknown.
package trace
