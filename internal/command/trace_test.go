package command

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"proxyhealth_exporter/config"
)

// trace returns the exit code, and the output or the error.
func trace(t *testing.T, args ...string) (int, string) {
	var out bytes.Buffer
	code := CantTell
	c, err := config.Parse(append([]string{"trace"}, args...), &out)
	if err == nil {
		code, err = Trace(t.Context(), c, &out)
	}
	if err != nil {
		return code, err.Error()
	}
	return code, out.String()
}

// expectTrace requires the phrases in order. A phrase that starts with ! must be absent.
func expectTrace(t *testing.T, args string, code int, phrases ...string) {
	t.Helper()
	got, text := trace(t, strings.Fields(args)...)
	rest := strings.Join(strings.Fields(text), " ")
	for _, phrase := range phrases {
		var ok bool
		if unwanted, absent := strings.CutPrefix(phrase, "!"); absent {
			ok = !strings.Contains(text, unwanted)
		} else {
			_, rest, ok = strings.Cut(rest, phrase)
		}
		if !ok || got != code {
			t.Errorf("trace %s exits %d, want %d with %q:\n%s", args, got, code, phrase, text)
			return
		}
	}
}

const goesWrong = " ^^^ IT GOES WRONG HERE"

func TestTraceSaysWhyRightIsRight(t *testing.T) {
	for _, rules := range []string{"nftables.nft", "ipv4.iptables"} {
		in := "--rules " + captures + rules + " --objects " + captures + "objects.json --to "
		expectTrace(t, in+"10.96.8.7:53/tcp", InSync, "default/zoo-7:dns-tcp", "From outside", "a pod", "and the node",
			": correct",
			"Dropped: internalTrafficPolicy: Local, and no endpoint is on this node.", "!WRONG")
		expectTrace(t, in+"10.96.8.7:53 --protocol udp --from node", InSync, "default/zoo-7:dns,", "53/UDP", "!a pod")
		expectTrace(t, in+"10.96.8.2:80 --from pod", InSync,
			"Rejected: the Service has no ready endpoint for this port")
		expectTrace(t, in+"10.96.8.19:3868 --from outside", InSync, "3868/SCTP", "every ready endpoint is used",
			"25% of connections", "masqueraded", "3 more branches like it, 25% each")
		expectTrace(t, in+"192.0.2.10:30015 --from 198.51.100.9:51234", InSync, "From outside (198.51.100.9)",
			"with affinity for 3 h",
			"externalTrafficPolicy: Local, so only the endpoints on this node", "(not matched by an ordinary, first client: a list of recent clients)",
			"50% of connections", "keeping the client's address")
		expectTrace(t, in+"default/zoo-5:30015 --from 192.0.2.10", InSync, "From the node",
			"lets this client use other nodes' endpoints")
		expectTrace(t, in+"203.0.113.1:3868 --from 100.64.0.9", InSync,
			"Dropped: the client is outside loadBalancerSourceRanges")
	}
}

func TestTraceFollowsEveryProtocolOfAPort(t *testing.T) {
	rules := save(t, edit(t, captured(t, "ipv4.iptables"), `(?m)^-A FORWARD .* -j KUBE-PROXY-FIREWALL$`,
		"-A FORWARD -p udp -j DROP\n$0"))
	in := "--rules " + rules + " " + captures + "ipv6.iptables" + " --objects " + captures + "objects.json --from pod --to "
	for _, target := range []string{"10.96.8.31:53", "default/zoo-31:53"} {
		expectTrace(t, in+target, Mismatch, "53/UDP", "BLOCKED", "-p udp -j DROP"+goesWrong, "53/TCP", ": correct")
		expectTrace(t, in+target+" --protocol tcp", InSync, "53/TCP", "!UDP")
	}
}

func TestTracePointsAtTheFault(t *testing.T) {
	good, err := os.ReadFile(pasted + "good.iptables")
	if err != nil {
		t.Fatal(err)
	}
	// edited returns the good rules, with the lines that hold a phrase changed or removed.
	edited := func(phrase string, oldNew ...string) string {
		var rules strings.Builder
		for line := range strings.Lines(string(good)) {
			if !strings.Contains(line, phrase) {
				rules.WriteString(line)
			} else if len(oldNew) > 0 {
				rules.WriteString(strings.NewReplacer(oldNew...).Replace(line))
			}
		}
		return save(t, rules.String())
	}
	for rules, phrases := range map[string][]string{
		pasted + "accept-first.iptables": {
			"WRONG [unhooked]", "-A PREROUTING -j ACCEPT" + goesWrong, "From the node (192.0.2.10): correct",
		},
		pasted + "forward-reject.iptables": {
			"BLOCKED", "not at fault", "--reject-with icmp-host-prohibited" + goesWrong,
		},
		pasted + "no-masquerade.iptables": {
			"WRONG [masquerade]", "masquerades the connection]" + goesWrong, "(NOT WANTED)",
		},
		edited("-A PREROUTING"): {
			"WRONG [unhooked]", "prerouting hook leads to kube-proxy's rules]" + goesWrong,
		},
		edited("--probability"): {
			"WRONG [missing_endpoint]", "10.244.1.5:8080" + goesWrong, "!NOT WANTED",
		},
		edited("-A KUBE-SVC-446JGJO3FXDO7OFC"): {
			"WRONG [missing_service]", "KUBE-SVC-446JGJO3FXDO7OFC: [no rule takes the connection]" + goesWrong,
		},
		edited("--to-destination 10.244.1.5", "10.244.1.5", "10.244.9.9"): {
			"WRONG [stale_endpoint]", "10.244.9.9:8080" + goesWrong, "(NOT WANTED)",
			"=> sent to 10.244.0.6:8080, masqueraded Endpoints: 10.244.0.6:8080 on node-a 10.244.9.9:8080 no ready endpoint Note",
		},
		edited("--probability", "0.50000000000", "0.1"): {
			"WRONG [weights]", "10% of connections", goesWrong, "90% of connections",
		},
	} {
		expectTrace(t, "--rules "+rules+" --objects "+pasted+"objects.json --to 192.0.2.10:31635", Mismatch, phrases...)
	}
}

func TestTraceCannotTell(t *testing.T) {
	rules, objects := "--rules "+captures+"ipv4.iptables", " --objects "+captures+"objects.json"
	for to, phrase := range map[string]string{
		"10.96.8.7:54":                 "no Service has this address",
		"10.96.8.19:3868/tcp":          "there is only default/zoo-19:sig at 3868/SCTP",
		"default/zoo-7:http":           "there is only default/zoo-7:dns at",
		"default/nothing":              "headless, or misspelt",
		"[fd00:96::805]:80":            "none of the files holds its rules",
		"10.96.8.7":                    "needs a port",
		"10.96.8.7:53 --from fd00::1":  "different IP families",
		"10.96.8.7:53 --from pods":     "none of outside, pod, node or an address",
		"10.96.8.7:53 --protocol icmp": "none of tcp, udp and sctp",

		"10.96.8.7:53 --health.ignore-service default/zoo-7": "it is not judged",
	} {
		expectTrace(t, rules+objects+" --to "+to, CantTell, phrase, "!: correct")
	}
	expectTrace(t, rules+" --to 10.96.8.19:3868", CantTell, "without the API's objects", "-j DNAT", "!: correct")
	expectTrace(t, "--rules "+pasted+"ipvs-node.iptables --objects "+pasted+"objects.json --to default/web", CantTell,
		"IPVS mode", "!untranslated")
}

type tracesJSON struct {
	Traces []struct {
		Family            string `json:"ip_family"`
		From, To, Service string
		Correct           *bool
		Steps             []struct{ Backend, Table, Chain, Rule, Action string }
		Outcomes          []struct {
			Verdict, Endpoint  string
			Masquerade, Wanted bool
			Share              float64
		}
	}
}

func TestTraceOfManyEndpoints(t *testing.T) {
	const n = 5000
	var members, endpoints []string
	for i, a := 0, netip.MustParseAddr("10.244.1.0"); i < n; i, a = i+1, a.Next() {
		members, endpoints = append(members, fmt.Sprintf("%d : %v . 80", i, a)),
			append(endpoints, fmt.Sprintf(`{"addresses": ["%v"]}`, a))
	}
	endpoints[4321] = `{"addresses": ["10.244.0.99"]}`
	objects := save(t, `{"apiVersion": "v1", "kind": "List", "items": [
		{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n"},
			"status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.10"}]}},
		{"apiVersion": "v1", "kind": "Service", "metadata": {"namespace": "default", "name": "kubernetes"},
			"spec": {"clusterIP": "10.96.0.1", "clusterIPs": ["10.96.0.1"],
				"ports": [{"port": 80, "protocol": "TCP"}]}},
		{"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
			"addressType": "IPv4", "ports": [{"name": "", "port": 80, "protocol": "TCP"}],
			"metadata": {"namespace": "default", "name": "k", "labels": {"kubernetes.io/service-name": "kubernetes"}},
			"endpoints": [`+strings.Join(endpoints, ",")+`]}]}`)
	rules := save(t, `table ip kube-proxy {
		map service-ips {
			type ipv4_addr . inet_proto . inet_service : verdict
			elements = { 10.96.0.1 . tcp . 80 : goto service-X-default/kubernetes/tcp/ }
		}
		chain nat-prerouting { type nat hook prerouting priority dstnat; jump services; }
		chain nat-output { type nat hook output priority -100; jump services; }
		chain services { ip daddr . meta l4proto . th dport vmap @service-ips; }
		chain service-X-default/kubernetes/tcp/ {
			meta l4proto tcp dnat ip to numgen random mod 5000 map { `+strings.Join(members, ", ")+` }
		}
	}`)
	args := "--rules " + rules + " --objects " + objects + " --to default/kubernetes:80"
	expectTrace(t, args, Mismatch, "From outside", "and the node", "0.02% of connections",
		"1 : 10.244.1.1 . 80, … 4998 more }",
		"4321 : 10.244.17.225 . 80"+goesWrong, "4998 more branches like it")
	if _, text := trace(t, strings.Fields(args)...); len(text) > 2500 {
		t.Errorf("the text has %d bytes:\n%s", len(text), text)
	}

	_, text := trace(t, strings.Fields(args+" --from pod --output json")...)
	var out tracesJSON
	if err := json.Unmarshal([]byte(text), &out); err != nil || len(out.Traces) != 1 || len(text) > n*1000 {
		t.Fatalf("%v, in %d bytes: %.2000s", err, len(text), text)
	}
	tr, total, unwanted := out.Traces[0], 0.0, []string{}
	for _, o := range tr.Outcomes {
		if total += o.Share; !o.Wanted || o.Verdict != "forward" {
			unwanted = append(unwanted, o.Endpoint)
		}
	}
	got := fmt.Sprint(tr.Family, " ", tr.From, " ", tr.To, " ", tr.Service, " ", *tr.Correct, len(tr.Outcomes),
		tr.Steps[0])
	want := "IPv4 pod 10.96.0.1:80/TCP default/kubernetes false 5000 " +
		"{nftables kube-proxy nat-prerouting jump services jump services}"
	if got != want || math.Abs(total-1) > 1e-6 || !slices.Equal(unwanted, []string{"10.244.17.225:80"}) {
		t.Errorf("got %s, with a total share of %v, and %v unwanted", got, total, unwanted)
	}
}

func TestCheckTakesAnAddressAndSaysWhy(t *testing.T) {
	for target, phrase := range map[string]string{
		"10.96.8.7:53":   "dropped: internalTrafficPolicy: Local, and no endpoint is on this node",
		"[fd00:96::805]": "default/zoo-5 ClusterIP [fd00:96::805]:80/TCP",
		"default/zoo-2":  "rejected: the Service has no ready endpoint for this port",
		"203.0.113.1":    "dropped: the client is outside loadBalancerSourceRanges",
	} {
		code, text := check(t, "--rules", captures+"nftables.nft", "--objects", captures+"objects.json", "--service",
			target)
		if code != InSync || !strings.Contains(text, phrase) || strings.Contains(text, "zoo-19") {
			t.Errorf("--service %s exits %d, want %q:\n%s", target, code, phrase, text)
		}
	}
}

// The snapshot is of a real node in IPVS mode, from which one of web's IPv6 servers was deleted.
func TestTraceOfIPVS(t *testing.T) {
	const in = "--snapshot ../lab/testdata/snapshots/v1-ipvs.tar.gz --to default/web --from "
	expectTrace(t, in+"fd00:10:244::2", Mismatch, "From a pod", "WRONG [missing_endpoint]",
		"--match-set KUBE-6-CLUSTER-IP dst,dst -j ACCEPT", "in ipvsadm --save -n:", "-A -t [fd00:10:96::", "]:80"+goesWrong,
		"50% of connections", "keeping the client's address", "-r [fd00:10:244:1::2]:8080 -m")
	expectTrace(t, in+"198.51.100.9", InSync, "33.3% of connections", "-j MASQUERADE", "masqueraded", "!WRONG")
}

// In these snapshots a NetworkPolicy admits 10.244.0.17 to the Service's endpoint, by an ipset, and not 10.244.0.2.
func TestTraceOfANetworkPolicy(t *testing.T) {
	in := func(name, client string) string {
		return "--snapshot ../lab/testdata/snapshots/" + name + ".tar.gz --to default/internal --from " + client
	}
	expectTrace(t, in("v2-kube-router", "10.244.0.2"), Mismatch,
		"-j KUBE-NWPLCY-ADMIT", "-j REJECT --reject-with icmp-port-unreachable"+goesWrong, "!Note")
	expectTrace(t, in("v2-kube-router", "10.244.0.17"), InSync,
		"nft list table netdev early", "--match-set admitted4 src")
	for name, chain := range map[string]string{"v1-kube-router": "KUBE-NWPLCY-ADMIT", "v1-calico": "cali-pi-admit"} {
		for _, client := range []string{"10.244.0.2", "10.244.0.17"} {
			expectTrace(t, in(name, client), CantTell,
				"depends on match set in chain "+chain, "version 1, which lacks netdev and bridge tables", "!correct")
		}
	}
}
