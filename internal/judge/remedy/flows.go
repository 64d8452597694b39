package remedy

import (
	"strconv"
	"strings"

	"proxyhealth_exporter/internal/judge/traffic"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/show/shell"
)

// DeleteFlows returns the command that deletes one group of stale UDP flows from conntrack. It names both the frontend
// and the server, so it leaves the flows to every current endpoint alone. It changes no rule, so there is nothing to try
// on a copy of the node: a client's next packet starts a new flow, which the rules then send on.
func DeleteFlows(p traffic.Pinned) string {
	return shell.Command("conntrack", "--delete", "--family", strings.ToLower(inet.FamilyOf(p.To.Addr()).String()),
		"--proto", "udp", "--orig-dst", p.To.Addr().String(), "--orig-port-dst", strconv.Itoa(int(p.To.Port())),
		"--reply-src", p.Server.Addr().String(), "--reply-port-src", strconv.Itoa(int(p.Server.Port())))
}
