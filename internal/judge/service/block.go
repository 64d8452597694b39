package service

import (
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
)

// CauseServiceAddress is an endpoint that kube-proxy's own rules stop because it is a Service's address.
// Only a trace shows it as a block. For the verdict it is a warning.
const CauseServiceAddress Cause = "unreachable_endpoint"

// Causes returns every cause that the verdict counts.
func Causes() []Cause {
	return []Cause{CauseFirewall, CauseForwardingOff, CauseNoRoute, CauseBridgeNetfilterOff}
}

// Block is something on the node that stops an origin's connections. It is
// comparable. Rule moves as its chain is edited, so Cause and Origin are what lasts.
type Block struct {
	Cause  Cause
	Origin Origin
	// Rule is set for a firewall, and Setting names the sysctl of the causes that have one.
	Rule    ruleset.RuleRef
	Setting string
	// Reply is set when the first packet gets through, and the reply doesn't.
	Reply bool
	// ToFrontend is set when it is the frontend that has no route, and not its endpoints.
	ToFrontend bool
}

// Blocks returns the blocks that count for a frontend of some kind. Many nodes
// close their doors to the outside on purpose, so from there only the addresses
// that exist to be reached from outside count. Those can be any address that a
// Service's owner likes, so the node needs no route to them.
func Blocks(a *Actual, kind Kind) []Block {
	if len(a.Blocks) == 0 {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(a.Blocks), func(b Block) bool {
		return kind.External() && b.ToFrontend || !kind.External() && b.Origin == FromOutside
	})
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
