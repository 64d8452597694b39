package service

import (
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/node/ruleset"
)

// Cause is what blocks a frontend although kube-proxy's rules are right.
type Cause string

// The causes.
const (
	CauseFirewall           Cause = "firewall"
	CauseForwardingOff      Cause = "forwarding_off"
	CauseNoRoute            Cause = "no_route"
	CauseBridgeNetfilterOff Cause = "bridge_netfilter_off"
	CauseReversePath        Cause = "reverse_path"
	CauseUntracked          Cause = "untracked"
)

// These stop a connection in a trace, and are no block for the verdict.
const (
	// CauseServiceAddress is an endpoint that kube-proxy's own rules stop because it is a Service's address.
	CauseServiceAddress Cause = "unreachable_endpoint"
	// CauseHairpinOff is an endpoint on a bridge that can't reach itself.
	CauseHairpinOff Cause = "hairpin_off"
	// CauseLocalNetOff is a client on 127.0.0.1 whose packets may not leave the node.
	CauseLocalNetOff Cause = "route_localnet_off"
	// CauseOtherNAT is another program's rule that translates the connection, or keeps kube-proxy's from doing so.
	CauseOtherNAT Cause = "other_nat"
	// CauseWrongAddress is a packet that arrives with an address that its receiver doesn't accept.
	CauseWrongAddress Cause = "wrong_address"
)

// These say how kube-proxy's own rules keep a connection from an endpoint, rightly or not.
const (
	// CauseRefused is a drop or a reject.
	CauseRefused Cause = "refused"
	// CauseUntranslated is a connection that no rule sends anywhere.
	CauseUntranslated Cause = "untranslated"
	// CauseUnwantedEndpoint is one that is sent to an address which the API doesn't list.
	CauseUnwantedEndpoint Cause = "unwanted_endpoint"
	// CauseUnmasqueraded is one that leaves for another node as it came, so that its reply won't return.
	CauseUnmasqueraded Cause = "unmasqueraded"
)

// Causes returns every cause that the verdict counts.
func Causes() []Cause {
	return []Cause{
		CauseFirewall, CauseForwardingOff, CauseNoRoute, CauseBridgeNetfilterOff, CauseReversePath, CauseUntracked,
	}
}

// Block is something on the node that stops an origin's connections. It is
// comparable. Rule moves as its chain is edited, so Cause and Origin are what lasts.
type Block struct {
	Cause  Cause
	Origin Origin
	// Rule is set for the causes that are a rule's, and Setting names the sysctl of those that have one.
	Rule    ruleset.RuleRef
	Setting string
	// Hook is that of a firewall's rule.
	Hook ruleset.Hook
	// Tunnel names the interface whose own packets are stopped, or is empty.
	Tunnel string
	// Reply is set when the first packet gets through, and the reply doesn't.
	// Discovery is set when it is IPv6's neighbour discovery that doesn't.
	Reply, Discovery bool
	// ToFrontend is set when the packet is stopped while it is still addressed to the frontend,
	// and ByAddress when a rule has picked it by that address.
	ToFrontend, ByAddress bool
}

// BlockedEndpoint is where kube-proxy's rules send some of a blocked origin's connections.
type BlockedEndpoint struct {
	Origin   Origin
	Endpoint netip.AddrPort
}

// Blocks returns the blocks that count for a frontend of some kind.
func Blocks(a *Actual, kind Kind) []Block {
	if len(a.Blocks) == 0 {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(a.Blocks), func(b Block) bool { return !b.countsFor(kind) })
}

func (b Block) countsFor(kind Kind) bool {
	switch {
	case kind.External() && b.Origin == FromOutside:
		// The address can be any that a Service's owner likes, so a rule against it is no fault of the node's.
		return !b.ByAddress
	case b.Origin == FromOutside:
		// Many nodes close their doors to the outside on purpose.
		return false
	case kind == NodePort:
		// That is where the rules stand which close NodePorts.
		return !b.ToFrontend || b.Cause == CauseUntracked
	}
	// For the same reason as above, the node needs no way to an external address.
	return !kind.External() || !b.ToFrontend
}

// Obstacle is a rule of kube-proxy's that could not be judged.
type Obstacle struct {
	// What is the test or action, such as "match time".
	What string
	// Rule has position 0 where the fault is the chain's, as with a loop of jumps.
	Rule ruleset.RuleRef
	// Comment is the rule's, and may name a Service.
	Comment string
}

// HealthCheck is what a Service's healthCheckNodePort should answer in one family.
type HealthCheck struct {
	// Port is zero for a Service that has none.
	Port uint16
	// LocalEndpoints counts the addresses of the ready endpoints on this node, and
	// AtMost is higher where slices disagree with each other or with the Service.
	// With any, the answer is 200.
	LocalEndpoints, AtMost int
}

// Admission is what the rules do with a load balancer's probe of a healthCheckNodePort.
type Admission struct {
	// Reason is [HealthCheckPort] when kube-proxy's rules should let the probe in, and don't.
	Reason Reason
	// Closed is set when the host's firewall stops the probe, whatever kube-proxy's rules do.
	Closed bool
	// Rule is what stops the probe, in either case.
	Rule ruleset.RuleRef
}
