package cluster

import (
	"context"
	"encoding/json"
	"net/netip"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
)

// ServiceRanges lists the ServiceCIDRs once. A cluster before 1.33 has none, and the result is then empty but not nil.
func (w *Watcher) ServiceRanges(ctx context.Context) ([]netip.Prefix, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, w.timing.confirm, errSilent)
	defer cancel()
	ranges := []netip.Prefix{}
	body, err := w.client.rest.Get().AbsPath("apis/networking.k8s.io/v1/servicecidrs").
		SetHeader("Accept", runtime.ContentTypeJSON).MaxRetries(0).DoRaw(ctx)
	if apierrors.IsNotFound(err) {
		return ranges, nil
	}
	if err != nil {
		return nil, err
	}
	var list struct {
		Items []struct{ Spec struct{ CIDRs []string } }
	}
	if err := json.Unmarshal(body, &list); err != nil {
		return nil, err
	}
	for _, item := range list.Items {
		ranges = append(ranges, parsePrefixes(item.Spec.CIDRs)...)
	}
	return ranges, nil
}
