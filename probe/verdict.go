package probe

import (
	"fmt"
	"slices"

	"proxyhealth_exporter/internal/compare"
	"proxyhealth_exporter/internal/report"
	"proxyhealth_exporter/internal/ruleset"
	"proxyhealth_exporter/internal/service"
	"proxyhealth_exporter/internal/status"
)

func unknown(message string) report.Verdict {
	return report.Verdict{State: report.Unknown, Message: message}
}

// starting is an unknown that time will settle.
func starting(message string) report.Verdict {
	return report.Verdict{State: report.Unknown, Message: message, Provisional: true}
}

func (o observation) behind() bool {
	return !o.api.BehindSince.IsZero() && o.now.Sub(o.api.BehindSince) > o.staleAfter
}

// decide returns the family's verdict, and whether the exporter is blind. unreadable may be nil.
func (f *family) decide(o observation, unreadable *report.Verdict) (_ report.Verdict, blind bool) {
	if unreadable != nil {
		return *unreadable, true
	}
	noView := o.apiProblem()
	overdue := f.Overdue(o.staleAfter)
	switch {
	case f.Fault != nil && f.Age(f.Fault.Since) > o.staleAfter:
		if noView != nil {
			overdue = nil
		}
		return status.StaleVerdict(overdue, f.Fault), noView != nil
	case noView != nil:
		noView.Provisional = noView.Provisional || f.Fault != nil
		return *noView, true
	case len(overdue) > 0 && (o.view == compare.NoAPI || f.confirmed(overdue)):
		return status.StaleVerdict(overdue, nil), false
	case len(overdue) > 0 && f.failure != nil:
		v := unknown("the rules differ from the exporter's view of the API, which can't be shown to be current")
		v.Detail = f.failure.Error()
		return v, true
	case len(overdue) > 0 && f.State == report.Stale:
		return status.StaleVerdict(overdue, nil), false
	case len(overdue) > 0:
		// For the moment that a confirmation takes, the state stays as it is.
		v := f.Verdict
		v.Provisional = true
		return v, f.blind
	}
	return f.withoutOverdue(o), false
}

// apiProblem returns nil unless there is an API and the view of it can't be used.
func (o observation) apiProblem() *report.Verdict {
	var v report.Verdict
	switch {
	case o.view == compare.NoAPI || o.view == compare.Listed && !o.behind():
		return nil
	case o.view == compare.Listed:
		v = unknown("the exporter's own view of the API is not current")
	case o.api.Synced:
		v = unknown(fmt.Sprintf("the API has no Node named %q; set --node-name or NODE_NAME", o.nodeName))
	case o.api.Status.Err != nil:
		v = unknown("can't list Services and EndpointSlices from the API")
		v.Provisional = !o.behind()
	default:
		v = starting("listing Services and EndpointSlices")
	}
	if o.api.Status.Err != nil {
		v.Detail = o.api.Status.Err.Error()
	}
	return &v
}

func (f *family) withoutOverdue(o observation) report.Verdict {
	inherited := f.Fault != nil && f.Fault.Inherited || slices.ContainsFunc(f.Mismatches, func(m *compare.Mismatch) bool { return m.Inherited })
	switch {
	case f.Obstacle != "":
		return status.UntraceableVerdict(f.Obstacle)
	case inherited:
		return starting("the rules were already wrong when first seen; waiting for them to be put right or to age")
	case o.view == compare.NoAPI:
		return f.withoutAPI(o)
	case !f.Used:
		return report.Verdict{State: report.Unused, Message: "no Service has this family"}
	}
	return report.Verdict{State: report.Healthy, Message: "no mismatch is overdue"}
}

// withoutAPI judges rules of sound structure by kube-proxy's own signals.
func (f *family) withoutAPI(o observation) report.Verdict {
	s := &f.signals
	switch waited := o.now.Sub(s.pendingSince); {
	case !s.fresh(o) && o.proxy.Families[f.family.Other()] != nil && f.Backend == ruleset.BackendNone && !f.Used:
		return report.Verdict{State: report.Unused, Message: "kube-proxy does not run this family"}
	case !s.fresh(o):
		return unknown("with no API, and no signals for this family from kube-proxy (1.33 on), intact rules could be frozen")
	case s.pendingSince.IsZero():
	case !f.Used:
		return unknown("kube-proxy has not synced this family, and with no API it is unknown whether a Service has it")
	case waited > o.staleAfter:
		return report.Verdict{
			State: report.Stale, Reasons: []service.Reason{report.SyncOverdue}, Lag: waited,
			Message: "kube-proxy has not synced a queued change (" + string(report.SyncOverdue) + ")",
		}
	case s.doubtful:
		return starting("kube-proxy has a queued change that it has failed to sync, or that may be old")
	}
	switch {
	case f.Used:
		return report.Verdict{State: report.Healthy, Message: "the rules are intact, and kube-proxy has synced what it queued"}
	case f.Backend == ruleset.BackendNone:
		return unknown("kube-proxy has no rules in this family, and with no API it is unknown whether a Service has it")
	}
	return report.Verdict{State: report.Unused, Message: "the kernel serves no Service in this family"}
}
