name: frappe
data: {path: frappe.csv.gz, label: used}
features:
  categorical: [user, item, daytime, weekday, isweekend, homework, cost, weather, country, city]
