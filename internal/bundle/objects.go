package bundle

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Objects is what a file of kubectl's output holds.
type Objects struct {
	Nodes    []corev1.Node
	Services []corev1.Service
	Slices   []discoveryv1.EndpointSlice
}

// ReadObjects reads kubectl's JSON or YAML: any number of lists and objects,
// with prompts and warnings around them. Other kinds are skipped. A file that
// is visibly incomplete is an error, which names the file and the line.
func ReadObjects(path string) (Objects, error) {
	text, err := ReadText(path)
	if err != nil {
		return Objects{}, err
	}
	o, err := parseObjects(text)
	if err != nil {
		return Objects{}, fmt.Errorf("%s:%w", Name(path), err)
	}
	return o, nil
}

func parseObjects(text []byte) (Objects, error) {
	var o Objects
	err := eachDocument(text, func(d document) error {
		err := o.add(d.json, metav1.TypeMeta{})
		switch {
		case errors.Is(err, errTruncated):
			return errorAt(text, d.end-1, "%v", err)
		case err != nil:
			return errorAt(text, d.start, "%v", err)
		}
		return nil
	})
	return o, err
}

var errTruncated = errors.New("truncated")

// outline is enough of any object or list to tell what it is, and whether it is whole.
type outline struct {
	metav1.TypeMeta
	Metadata struct{ Name, ResourceVersion, Continue string }

	Items, Status, Ports json.RawMessage
}

// add takes in an object or a list. Items of a typed list have their type implied.
func (o *Objects) add(data []byte, implied metav1.TypeMeta) error {
	var out outline
	if err := json.Unmarshal(data, &out); err != nil {
		return fmt.Errorf("not a Kubernetes object: %w", err)
	}
	out.Kind, out.APIVersion = cmp.Or(out.Kind, implied.Kind), cmp.Or(out.APIVersion, implied.APIVersion)
	// kubectl sorts the keys, so a list's kind comes after its items.
	itemKind, isList := strings.CutSuffix(out.Kind, "List")
	switch {
	case out.Kind == "" && out.APIVersion == "" && out.Items == nil:
		return errors.New("not a Kubernetes object: it has no kind")
	case out.Kind == "", !isList && out.Items != nil:
		return fmt.Errorf("%w: the document ends before its kind", errTruncated)
	case out.Kind == "List" && out.Items == nil:
		return fmt.Errorf("%w: the List has no items", errTruncated)
	case isList && out.Metadata.Continue != "":
		return fmt.Errorf("%w: this is only one page of a list", errTruncated)
	case isList && out.Items != nil:
		var items []json.RawMessage
		if err := json.Unmarshal(out.Items, &items); err != nil {
			return fmt.Errorf("the items are not a list: %w", err)
		}
		for _, item := range items {
			if err := o.add(item, metav1.TypeMeta{Kind: itemKind, APIVersion: out.APIVersion}); err != nil {
				return err
			}
		}
		return nil
	case out.Metadata.Name == "":
		return fmt.Errorf("%w: the %.40q has no name", errTruncated, out.Kind)
	}
	if err := o.addObject(data, out, implied.APIVersion == ""); err != nil {
		return fmt.Errorf("%.40q %.260q: %w", out.Kind, out.Metadata.Name, err)
	}
	return nil
}

// addObject takes in one object. One that stands alone has no closing line to
// show that it is whole, but the server always sends its last key.
func (o *Objects) addObject(data []byte, out outline, alone bool) (err error) {
	var lastKey json.RawMessage
	switch out.APIVersion + " " + out.Kind {
	case "v1 Node":
		o.Nodes, err = appendObject(o.Nodes, data, "")
		lastKey = out.Status
	case "v1 Service":
		o.Services, err = appendObject(o.Services, data, metav1.NamespaceDefault)
		lastKey = out.Status
	case "discovery.k8s.io/v1 EndpointSlice":
		o.Slices, err = appendObject(o.Slices, data, metav1.NamespaceDefault)
		lastKey = out.Ports
	default:
		return nil
	}
	if alone && lastKey == nil && out.Metadata.ResourceVersion != "" {
		return fmt.Errorf("%w: its last fields are missing", errTruncated)
	}
	return err
}

func appendObject[T any, P interface {
	*T
	metav1.Object
}](list []T, data []byte, namespace string) ([]T, error) {
	var object T
	err := json.Unmarshal(data, &object)
	p := P(&object)
	p.SetNamespace(cmp.Or(p.GetNamespace(), namespace))
	p.SetManagedFields(nil)
	return append(list, object), err
}
