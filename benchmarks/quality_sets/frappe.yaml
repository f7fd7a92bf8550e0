name: frappe
data: {path: frappe.csv.gz, label: used, split: [0.8, 0.1, 0.1]}
features:
  categorical: [user, item, daytime, weekday, isweekend, homework, cost, weather, country, city]
