package network

import (
	"encoding/json"
	"reflect"
	"testing"

	"proxyhealth_exporter/internal/node/inet"
)

func TestAnUnknownHostHasNoObstacle(t *testing.T) {
	s := (*Host)(nil).Of(inet.IPv6)
	if s.IsDisabled() || s.ForwardingOff() != "" || s.Routes() != nil || s.WithoutHairpin() != nil {
		t.Error("a nil stack reports something")
	}
	if !stack().Since(s).All {
		t.Error("the first reading doesn't touch everything")
	}
}

func TestAHostSurvivesJSON(t *testing.T) {
	v4 := stack(addRoute("10.96.0.0/16", 0, ""))
	want, got := &Host{IPv4: v4, IPv6: &Stack{Disabled: true}, Replacement: Cilium}, &Host{}
	text, err := json.Marshal(want)
	if err == nil {
		err = json.Unmarshal(text, got)
	}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("%s came back as %+v, %v", text, got, err)
	}
}
