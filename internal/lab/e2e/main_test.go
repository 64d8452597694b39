// Package e2e tests the exporter's binary from the outside, beside a real kube-proxy and API server.
//
// A test builds a node with package lab, breaks something or leaves it alone, and checks what the exporter says. Many
// also make real connections, since a verdict is right only if it agrees with those. docs/testing.md says how to run
// them.
//
// startNodes gives a group of nodes that a test takes through its steps together, and forEachFault calls a function
// while each of the table of faults is in place. By default most tests try each case on one backend or in one family.
// With LAB_LONG they try all, on more seeds and on kube-proxy 1.29 to 1.34. The main ones require:
//
//   - TestDifferential: real kube-proxies under random churn are never stale, and have the same rule counts.
//   - TestMutations: after one change to the rules, there is a mismatch or a block exactly if some connection's fate or
//     source address changed. It draws again only if the kernel refuses a change. It leaves out SCTP and the hairpin
//     rules of other nodes' endpoints. Its firewall leaves NodePorts open, since a mismatch behind a closed one changes
//     nothing for a client.
//   - TestFaultsInNode: each fault breaks a connection, and /healthz, the metrics, /status, check and a snapshot name
//     it.
//   - TestHostCases: after one change to a firewall, route or setting, trace gives each connection's fate, or says that
//     it can't tell. What stops a whole origin is a block, and a NetworkPolicy is not.
//   - TestNeighbours, TestPlatforms, TestOddServices, TestQuiet*, TestRollout: nothing is reported where connections
//     work.
//   - TestRemedies*: connections work again after the printed commands, nothing else opens, and a late or second run
//     does no harm.
//   - TestTrace: the kernel's own trace or counters give the same rules, word for word.
//   - TestSilentPeers: a peer that loses one family shows and clears in time, and policies, rollouts and drains stay
//     quiet.
//   - TestNeverWronglyGreen: faults that hide behind activity or names are found.
//   - TestMigrations, TestRandomMigrations, TestDiff: the command names just the connections that really change. An old
//     kernel, a missing kernel option, invalid packets and kube-proxy after 1.34 are not run.
//   - TestVM*, with the tag vm: IPVS mode and the move from it, a smoke test of the other backends, and a kernel
//     without IPv6 or nf_tables.
package e2e

import (
	"testing"

	"proxyhealth_exporter/internal/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }
