// Package netfilter works out what the kernel does with a connection, without sending a packet.
//
// It takes the connection's packets, which are the SYN, the SYN-ACK and the ACK, or a UDP request and its reply,
// through every hook, table and routing decision in the kernel's order. It keeps their marks and their conntrack
// entry as the kernel would. It knows nothing of Services or kube-proxy.
//
// Every test answers yes, no or maybe. At a maybe the packet forks, and both ways are followed. Forks that come to
// the same state join again, so a rule that only logs costs nothing. Take this chain:
//
//	-A FORWARD -m time --timestart 22:00 -j LOGGED
//	-A FORWARD -m bpf --bytecode … -j DROP
//
// The first rule forks, and the forks join when LOGGED returns. The second leaves two fates: the connection
// completes, or it is dropped. [Result.Undecided] then names that rule. A random choice, as among a Service's
// endpoints, forks too, but is no maybe: each way is taken by a known share of the connections.
//
// The client is an ordinary, first one. It has an ephemeral port, is under every limit, and is on no list of recent
// clients. That is part of the question, so it leaves the answer certain. The steps say where it was used.
//
// What lies beyond the node is taken to work: a server answers whatever reaches it, by the way that it came.
//
// # Tests
//
// The tests load firewalls on a node with no cluster, and compare the answer with real TCP and UDP connections. What
// the kernel did must be among the fates, and the only one unless the firewall has something unknowable. SCTP, IP-in-IP
// and IPVS are not compared.
//
// TestRandomFirewalls makes 300 firewalls, or 20,000 with LAB_LONG. One that fails is shrunk to its fewest commands,
// which can be pasted into testdata, where TestWrittenFirewalls has the shapes of common CNIs and firewalls. To try one
// seed again:
//
//	LAB_SEED=1234 LAB_RULESETS=1 go test ./internal/netfilter -run TestRandomFirewalls
package netfilter
