package explain

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/source"
	"proxyhealth_exporter/internal/show/report"
)

// Message says why a family is in its state. It is shown on /healthz, which is open to the
// network, so it holds no error text, and no name that the kernel or the cluster gave.
func Message(r *report.Report, f *report.Family) string {
	switch f.Ground {
	case verdict.Overdue:
		return count(len(f.Wrong), "frontend is", "frontends are") + " wrong" + reasonList(f)
	case verdict.Damaged:
		return faultText(f.Fault.Fault) + reasonList(f)
	case verdict.SyncOverdue:
		return "kube-proxy has not synced a queued change" + reasonList(f)
	case verdict.ReadFailed:
		if mistake, ok := errors.AsType[source.SetupError](f.Err); ok {
			return fmt.Sprintf("can't read %s: %v", f.Source, mistake)
		}
		return fmt.Sprintf("can't read %s", f.Source)
	case verdict.ReadTooOld:
		return fmt.Sprintf("no complete read of %s for too long", f.Source)
	case verdict.NoSuchNode:
		return fmt.Sprintf("the API has no Node named %q; set --node-name or NODE_NAME", r.Node)
	case verdict.Untraceable:
		return "kube-proxy's rules can't be traced: " + withoutServiceNames(obstacleText(f.Obstacle))
	case verdict.Replaced:
		return fmt.Sprintf("kube-proxy has not been seen on this node, and %s appears to do its work", r.Host.Replacement)
	case verdict.RulesPartlySaved:
		return r.Saved.Partial[f.IPFamily]
	case verdict.RulesNotSaved:
		const give = `give the output of "iptables-save; ip6tables-save", or in nftables mode of "nft list ruleset"`
		if f.Used {
			return "Services have this family, but none of the files holds its rules; " + give
		}
		return "none of the files holds kube-proxy's rules, so nothing was checked; " + give
	default:
		if text, ok := savedMessages()[f.Ground]; ok && r.Saved != nil {
			return text
		}
		return plainMessages()[f.Ground]
	}
}

func plainMessages() map[verdict.Ground]string {
	return map[verdict.Ground]string{
		verdict.Starting:           "starting",
		verdict.ReadingRules:       "reading the rules for the first time",
		verdict.AwaitingKubeProxy:  "waiting for kube-proxy's first answer",
		verdict.Listing:            "listing Services and EndpointSlices",
		verdict.WrongWhenFirstSeen: "the rules were already wrong when first seen; waiting for them to be put right or to age",
		verdict.Confirming:         "a mismatch is overdue; confirming that the exporter's view of the API is current",
		verdict.MaybeOverdue:       "a mismatch may be overdue, but the reads so far don't prove it",
		verdict.SyncInDoubt:        "kube-proxy has a queued change that it has failed to sync, or that may be old",
		verdict.ListFailed:         "can't list Services and EndpointSlices from the API",
		verdict.ViewBehind:         "the exporter's own view of the API is not current",
		verdict.ViewUnconfirmed:    "the rules differ from the exporter's view of the API, which can't be shown to be current",
		verdict.Halted:             "the exporter's comparison has not run for too long",
		verdict.NoSignals:          "with no API, and no signals for this family from kube-proxy (1.33 on), intact rules could be frozen",
		verdict.UnsyncedOrUnused:   "kube-proxy has not synced this family, and with no API it is unknown whether a Service has it",
		verdict.NoRulesOrUnused:    "kube-proxy has no rules in this family, and with no API it is unknown whether a Service has it",
		verdict.NoneOverdue:        "no mismatch is overdue",
		verdict.IntactAndSynced:    "the rules are intact, and kube-proxy has synced what it queued",
		verdict.NoServices:         "no Service has this family",
		verdict.NotRun:             "kube-proxy does not run this family",
		verdict.NothingServed:      "the kernel serves no Service in this family",
	}
}

func savedMessages() map[verdict.Ground]string {
	return map[verdict.Ground]string{
		verdict.NoneOverdue:        "no mismatch",
		verdict.NoRulesOrUnused:    "the dump has no rules of kube-proxy's; give --objects to learn whether it should",
		verdict.FilterNotSaved:     "the dump has no filter table, which some frontends depend on: it is truncated or partial",
		verdict.ObjectsPartlySaved: "the rules serve Services that the objects lack, but the objects look partial",
	}
}

// TransitionMessage says why a family of the report made a transition.
func TransitionMessage(r *report.Report, t report.Transition) string {
	f := &r.Families[t.Family]
	switch {
	case len(t.Blocked) > 0 && (t.From == t.To || t.To.Passes()):
		return blockedHeadline(withoutRuleText(r), f, f.Problems())
	case t.From == t.To:
		return "nothing is blocked any more"
	}
	return Message(r, f)
}

func reasonList(f *report.Family) string { return " (" + strings.Join(namesOf(f.Reasons), ", ") + ")" }

// namesOf never returns nil, which JSON would show as null.
func namesOf[S ~string](values []S) []string {
	names := make([]string, len(values))
	for i, v := range values {
		names[i] = string(v)
	}
	return names
}

// Detail adds to [Message] what may name a Service. It is empty if there is nothing to add.
func Detail(r *report.Report, f *report.Family) string {
	switch {
	case len(f.Wrong) > 0:
		return describe(r, f.Wrong[0])
	case f.Ground == verdict.Untraceable && f.Obstacle.Comment != "":
		return fmt.Sprintf("%s (comment %q)", obstacleText(f.Obstacle), f.Obstacle.Comment)
	case f.Ground == verdict.Untraceable:
		return obstacleText(f.Obstacle)
	case f.Err != nil:
		return f.Err.Error()
	}
	return ""
}

func faultText(f trace.Fault) string {
	switch {
	case f.Chain == "":
		return "kube-proxy's rules are gone"
	case f.Reason == service.Unhooked:
		return fmt.Sprintf("nothing leads from the %v hook to chain %s", f.Hook, f.Chain)
	}
	return fmt.Sprintf("kube-proxy's chain %q leads to no Service", f.Chain)
}

func obstacleText(o *service.Obstacle) string {
	if o.Rule.Position == 0 {
		return fmt.Sprintf("%s in chain %s of table %s", o.What, o.Rule.Chain, o.Rule.Table.Name)
	}
	return fmt.Sprintf("%s in rule %d of chain %s, table %s", o.What, o.Rule.Position, o.Rule.Chain, o.Rule.Table.Name)
}

// withoutServiceNames cuts short every word that could hold a namespace and a name,
// as nftables mode's chains and sets do after their kind and hash.
func withoutServiceNames(text string) string {
	words := strings.Fields(text)
	for i, w := range words {
		if !strings.Contains(w, "/") {
			continue
		}
		words[i] = "…"
		if parts := strings.SplitN(w, "-", 3); len(parts) == 3 && len(parts[1]) == 8 && parts[1] == strings.ToUpper(parts[1]) {
			words[i] = parts[0] + "-" + parts[1] + "-…"
		}
	}
	return strings.Join(words, " ")
}

// backendName claims no variant of iptables for a file that doesn't give one.
func backendName(r *report.Report, b dataplane.Backend) dataplane.Backend {
	if b.IPTables() && r.Saved != nil && r.Saved.IPTablesVariantUnknown {
		return "iptables"
	}
	return cmp.Or(b, dataplane.BackendNone)
}

// toolName is [backendName] for the backend whose tool shows a table.
func toolName(r *report.Report, id ruleset.TableID) dataplane.Backend {
	return backendName(r, r.Families[id.Family].Tool(id))
}

// KubeProxyVersion returns kube-proxy's version, such as "1.34.3", or "" if it is unknown.
func KubeProxyVersion(r *report.Report) string {
	v := r.KubeProxy.Proxy.Version
	if v == (service.Version{}) {
		return ""
	}
	return fmt.Sprintf("1.%d.%d", v.Minor, v.Patch)
}

// Warning says what a warning that applies to a family is about.
func Warning(r *report.Report, f *report.Family, w report.Warning) string {
	switch n := f.Warning(w); w {
	case report.TopologyIgnored:
		return count(n, "frontend uses", "frontends use") + " every endpoint although topology hints apply"
	case report.LeftoverRules:
		return fmt.Sprintf("harmless rules of kube-proxy's are left in %v", f.Leftovers)
	case report.NoRoute:
		return "the node has no route to its ClusterIPs"
	case report.ForwardingOff:
		return fmt.Sprintf("forwarding is off (%s)", f.ForwardingOff)
	case report.StaleUDPFlows:
		return staleFlowsText(&f.Traffic)
	case report.AddressNotServed:
		return fmt.Sprintf("nodePortAddresses covers %v, but kube-proxy serves no NodePort there until its next full sync", f.Unserved)
	case report.CompetingRule:
		return count(n, "frontend", "frontends") + " may be taken by another program's " + ruleName(r, f.CompetingDNAT) +
			", which has the same priority as kube-proxy's rules"
	case report.UnreachableEndpoint:
		return unreachableText(f.Unreachable)
	case report.HairpinOff:
		return fmt.Sprintf("hairpin mode is off on %s of the pods' bridge, such as %s, so an endpoint behind one "+
			"can't reach itself through its Service", count(n, "port", "ports"), f.WithoutHairpin[0])
	case report.HealthCheckClosed:
		return count(n, "healthCheckNodePort is", "healthCheckNodePorts are") + " closed by " + ruleName(r, f.ClosedBy)
	}
	return string(w)
}
