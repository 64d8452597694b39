package explain

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/judge/remedy"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/ruleset"
)

// closure is what a firewall stops, as far as it bears on the setting that lets it pass.
type closure struct {
	service.Block
	family inet.Family
	stack  *network.Stack
	// pods is the cluster's range, or zero. healthPort is zero unless it is such a port that is stopped.
	pods       netip.Prefix
	healthPort uint16
}

// lastingSetting says how to let some traffic pass in the program that a firewall is from, since
// a command is lost when that reloads. hasCommand tells whether there is one.
func lastingSetting(program remedy.Firewall, hasCommand bool, stopped ...closure) string {
	each := func(setting func(closure) string) string {
		var all []string
		for _, c := range stopped {
			if s := setting(c); !slices.Contains(all, s) {
				all = append(all, s)
			}
		}
		return strings.Join(all, "; and ")
	}
	lost := ""
	if hasCommand {
		lost = fmt.Sprintf("The commands are lost when %s reloads, or the node boots. ", program)
	}
	switch program {
	case remedy.UFW:
		return lost + "In ufw, the lasting setting is " + each(inUFW)
	case remedy.Firewalld:
		return lost + "In firewalld, the lasting setting is " + each(inFirewalld) + ", run once as it is and once with --permanent"
	case remedy.Docker:
		if hasCommand {
			lost = "The commands are lost when the node boots. "
		}
		// https://docs.docker.com/engine/network/packet-filtering-firewalls/#docker-on-a-router
		return lost + `Docker sets that policy when it starts. From Docker 28, "ip-forward-no-drop": true in ` +
			"/etc/docker/daemon.json keeps it from doing so, which leaves all forwarding open unless another rule closes it"
	}
	if hasCommand {
		return "The commands are lost when the firewall is loaded again, so add the same rules in the program that wrote it"
	}
	return ""
}

func (c closure) podRange() string {
	if !c.pods.IsValid() {
		return "POD_RANGE"
	}
	return c.pods.String()
}

func (c closure) bridge() string {
	if c.stack == nil || c.stack.Pods == nil || !c.stack.Pods.Bridge {
		return ""
	}
	return c.stack.Pods.Interface
}

// tunnelPort returns the UDP port of the tunnel whose packets are stopped, or zero.
func (c closure) tunnelPort() uint16 {
	if c.Tunnel == "" || c.stack.Routes() == nil {
		return 0
	}
	if link := c.stack.Routes().LinkNamed(c.Tunnel); link != nil && link.Tunnel != nil {
		return link.Tunnel.Port
	}
	return 0
}

// inUFW follows ufw(8) and ufw-framework(8).
func inUFW(c closure) string {
	switch forwards := c.Hook == ruleset.Forward; {
	case c.tunnelPort() != 0:
		return fmt.Sprintf("`ufw allow proto udp from NODE_RANGE to any port %d`, with the range that the other nodes are in", c.tunnelPort())
	case c.Tunnel != "":
		return "`ufw allow from NODE_RANGE`, with the range that the other nodes are in"
	case c.healthPort != 0:
		return fmt.Sprintf("`ufw allow %d/tcp`, and the same for each other healthCheckNodePort", c.healthPort)
	case c.Origin == service.FromPod && forwards && c.family == inet.IPv6 && c.bridge() != "":
		return fmt.Sprintf("`ufw route allow from %s`, and for neighbour discovery `ufw route allow in on %[2]s out on %[2]s`",
			c.podRange(), c.bridge())
	case c.Origin == service.FromPod && forwards:
		return fmt.Sprintf("`ufw route allow from %s`", c.podRange())
	case c.Origin == service.FromPod && c.Hook == ruleset.Input:
		return fmt.Sprintf("`ufw allow from %s`, which opens all of the node's ports to pods", c.podRange())
	}
	v := inet.PerFamily[string]{"", "6"}[c.family]
	return fmt.Sprintf("the line `-A ufw%s-after-%v -m conntrack --ctstate DNAT -j ACCEPT` ahead of COMMIT in /etc/ufw/after%[1]s.rules, "+
		"which lets every Service's connections pass, NodePorts too", v, c.Hook)
}

// inFirewalld follows firewall-cmd(1).
func inFirewalld(c closure) string {
	trust := func(option string) string { return "`firewall-cmd --zone=trusted " + option + "`" }
	switch {
	case c.tunnelPort() != 0:
		return fmt.Sprintf("`firewall-cmd --add-port=%d/udp`", c.tunnelPort())
	case c.Tunnel != "":
		return trust("--add-source=NODE_RANGE")
	case c.healthPort != 0:
		return fmt.Sprintf("`firewall-cmd --add-port=%d/tcp`", c.healthPort)
	case c.Origin == service.FromPod && c.family == inet.IPv6 && c.bridge() != "":
		return trust("--add-source="+c.podRange()) + ", and for neighbour discovery " + trust("--add-interface="+c.bridge())
	case c.Origin == service.FromPod:
		return trust("--add-source=" + c.podRange())
	}
	return trust("--add-source=CLIENT_RANGE")
}
