package capture

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/read/cluster"
)

// maxNesting is how deep Lists may lie in Lists. kubectl never nests them.
const maxNesting = 8

// objects is what kubectl's output holds, trimmed. Of two with one name, the later counts.
type objects struct {
	nodes map[string]*service.Node
	// services has nil for one that calls for no rules.
	services map[service.Name]*service.Service
	// slices keep the API's form until it is known which node they are seen from.
	slices map[service.Name]*discoveryv1.EndpointSlice
	// managed holds the Services whose slices the control plane makes, so that each has at least one.
	managed map[service.Name]bool
	// lookalike is the last kind that was skipped although it resembles an EndpointSlice.
	lookalike string
}

func newObjects() *objects {
	return &objects{
		nodes: map[string]*service.Node{}, services: map[service.Name]*service.Service{},
		slices: map[service.Name]*discoveryv1.EndpointSlice{}, managed: map[service.Name]bool{},
	}
}

// parse takes in kubectl's JSON, YAML or KYAML: any number of lists and objects, with prompts
// and warnings around them. Other kinds are skipped. Text that is visibly incomplete is an error.
func (o *objects) parse(text []byte) error {
	found := false
	err := eachDocument(text, func(d document) error {
		found = true
		return locate(o.add(d, metav1.TypeMeta{}, 1), d.span)
	})
	if found {
		return err
	}
	if wrong := identify(string(text[:min(len(text), 1<<20)]), wrongObjects); wrong != nil {
		return wrong
	}
	return cmp.Or(err, errorAt(text, 0, "no Kubernetes objects found; %s", giveObjects))
}

var errTruncated = errors.New("truncated")

// locate gives an error a line of s, unless it has one.
func locate(err error, s span) error {
	if _, located := errors.AsType[*lineError](err); located || err == nil {
		return err
	}
	if errors.Is(err, errTruncated) {
		return errorAt(s.text, s.end-1, "%v", err)
	}
	return errorAt(s.text, s.start, "%v", err)
}

// outline is enough of any object or list to tell what it is, and whether it is whole.
type outline struct {
	metav1.TypeMeta
	Metadata struct{ Name, ResourceVersion, Continue string }

	Items, Status, Ports, Message json.RawMessage
}

// add takes in an object or a list. Items of a typed list have their type implied.
func (o *objects) add(d document, implied metav1.TypeMeta, depth int) error {
	data, err := d.envelope()
	if err != nil {
		return err
	}
	var out outline
	if err := json.Unmarshal(data, &out); err != nil {
		return fmt.Errorf("not a Kubernetes object: %w", err)
	}
	out.Kind, out.APIVersion = cmp.Or(out.Kind, implied.Kind), cmp.Or(out.APIVersion, implied.APIVersion)
	// kubectl sorts the keys, so a list's kind comes after its items.
	itemKind, isList := strings.CutSuffix(out.Kind, "List")
	switch {
	case out.Kind == "" && out.APIVersion == "" && out.Items == nil:
		return fmt.Errorf("not a Kubernetes object, since it has no kind; %s", giveObjects)
	case out.Kind == "Status":
		return fmt.Errorf("this is an error from the API server: %.200q", bytes.Trim(out.Message, `"`))
	case out.Kind == "Table", strings.HasPrefix(out.Kind, "PartialObjectMetadata"):
		return fmt.Errorf("this is a %.40q, which leaves out most of each object; %s", out.Kind, giveObjects)
	case out.Kind == "", !isList && out.Items != nil:
		return fmt.Errorf("%w: the document ends before its kind", errTruncated)
	case out.Kind == "List" && out.Items == nil:
		return fmt.Errorf("%w: the List has no items", errTruncated)
	case isList && out.Metadata.Continue != "":
		return fmt.Errorf("%w: this is only one page of a list; %s", errTruncated, giveObjects)
	case isList && depth > maxNesting:
		return fmt.Errorf("lists are nested more than %d deep, which is the limit", maxNesting)
	case isList && out.Items != nil:
		if err := json.Unmarshal(out.Items, &[]struct{}{}); err != nil {
			return fmt.Errorf("the items are not a list of objects: %w", err)
		}
		return o.addItems(d, data, metav1.TypeMeta{Kind: itemKind, APIVersion: out.APIVersion}, depth)
	case out.Metadata.Name == "":
		return fmt.Errorf("%w: the %.40q has no name", errTruncated, out.Kind)
	}
	if err := o.addObject(data, out, depth == 1); err != nil {
		return fmt.Errorf("%.40q %.260q: %w", out.Kind, out.Metadata.Name, err)
	}
	return nil
}

// addItems takes in the items of a list. Those that could not be told apart are still in its envelope.
func (o *objects) addItems(list document, envelope []byte, implied metav1.TypeMeta, depth int) error {
	hasLines := depth == 1 && list.items != nil
	if list.items == nil {
		list, _ = flowDocument(envelope, 0)
	}
	for _, item := range list.items {
		d, err := item.asDocument()
		if err == nil {
			err = o.add(d, implied, depth+1)
		}
		if hasLines {
			err = locate(err, item)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// addObject takes in one object. One that stands alone has no closing line to
// show that it is whole, but the server always sends its last key.
func (o *objects) addObject(data []byte, out outline, alone bool) error {
	var (
		lastKey = out.Status
		err     error
	)
	switch kind := out.APIVersion + " " + out.Kind; kind {
	case "v1 Node":
		var n corev1.Node
		err = json.Unmarshal(data, &n)
		o.nodes[n.Name] = cluster.Node(&n)
	case "v1 Service":
		var s corev1.Service
		err = json.Unmarshal(data, &s)
		name := qualify(&s.ObjectMeta)
		o.services[name] = cluster.Service(&s)
		o.managed[name] = o.services[name] != nil && (len(s.Spec.Selector) > 0 || name == kubernetesService())
	case "discovery.k8s.io/v1 EndpointSlice":
		var s discoveryv1.EndpointSlice
		err, lastKey = json.Unmarshal(data, &s), out.Ports
		o.slices[qualify(&s.ObjectMeta)] = trimSlice(&s)
	case "v1 Endpoints", "discovery.k8s.io/v1beta1 EndpointSlice":
		o.lookalike = kind
		return nil
	default:
		return nil
	}
	if alone && lastKey == nil && out.Metadata.ResourceVersion != "" {
		return fmt.Errorf("%w: its last fields are missing", errTruncated)
	}
	return err
}

// qualify returns an object's name, and gives it the default namespace if it has none.
func qualify(m *metav1.ObjectMeta) service.Name {
	m.Namespace = cmp.Or(m.Namespace, metav1.NamespaceDefault)
	return service.Name{Namespace: m.Namespace, Name: m.Name}
}

// trimSlice drops the largest of the fields that decide no rule.
func trimSlice(s *discoveryv1.EndpointSlice) *discoveryv1.EndpointSlice {
	s.ManagedFields, s.OwnerReferences = nil, nil
	delete(s.Annotations, corev1.LastAppliedConfigAnnotation)
	for i := range s.Endpoints {
		if ref := s.Endpoints[i].TargetRef; ref != nil {
			*ref = corev1.ObjectReference{Kind: ref.Kind, Name: ref.Name}
		}
	}
	return s
}
